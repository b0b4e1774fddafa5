"""CDLM: predictions at x_t must agree with a target network's at a cleaner x_s.

With M the scored positions, delta = t - s, and x_s drawn from the exact bridge:

    consistency loss:  (1 / delta) sum_M D(f(x_t), stopgrad f_target(x_s))
    anchor loss:       w(t)        sum_M D(f(x_t), x0)
    loss = (1 - kappa) consistency + kappa anchor

That sum has two readings, `shared_weights` and `split_weights`. `Consistency.example` draws the
noise on the host, and `ConsistencyExample.loss` runs the networks on the device. The masked and the
uniform subclass supply `corrupt`, `bridge` and w(t). The trainer divides by the batch's tokens, and
moves the target after the update.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pretrain.data.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.flops import Passes
from pretrain.formats.settings import Fraction
from pretrain.losses import divergences
from pretrain.losses.divergences import PositionLoss
from pretrain.losses.fused import Loss, Term
from pretrain.network.inputs import Inputs
from pretrain.noise import masked, schedule, uniform
from pretrain.noise.kinds import Uniform
from pretrain.noise.schedule import at_positions
from pretrain.objectives.consistency_schedules import ConsistencySchedules
from pretrain.objectives.interface import Denoiser, Moment, Scored
from pretrain.objectives.masked_diffusion import MaskedObjective
from pretrain.objectives.uniform_diffusion import UniformObjective, alphabet_of, corrupted

LARGEST_ANCHOR_WEIGHT = 8

Divergence = Literal["jsd", "forward_kl", "cross_entropy", "reverse_kl"]


class _Forms(NamedTuple):
    against_token: Callable[..., PositionLoss]
    against_target: Callable[..., PositionLoss]


# Forward KL is KL(target || online), which against a token is cross-entropy.
_DIVERGENCES = {
    "jsd": _Forms(divergences.OneHotJSD, divergences.JSD),
    "forward_kl": _Forms(divergences.CrossEntropy, divergences.ForwardKL),
    "cross_entropy": _Forms(divergences.CrossEntropy, divergences.ForwardKL),
    "reverse_kl": _Forms(divergences.SmoothedReverseKL, divergences.ReverseKL),
}


class Times(NamedTuple):
    """The times t and s [B]. Rows that are not `paired` [B] have only an anchor."""

    paired: Bools
    t: Floats
    s: Floats


class Noisy(NamedTuple):
    """Noisy ids [B, L], and the positions at which they leave the clean token in doubt."""

    ids: Ints
    in_doubt: Bools


class Weights(NamedTuple):
    """The weights [B, L] in: loss = consistency * D(f, f_target) + anchor * D(f, x0)."""

    consistency: Floats
    anchor: Floats


def shared_weights(kappa: float, *, delta: Floats, w: Floats) -> Weights:
    """Every row has (1 - kappa) consistency + kappa anchor."""
    return Weights(consistency=(1 - kappa) / delta, anchor=kappa * w)


def split_weights(paired: Bools, *, delta: Floats, w: Floats) -> Weights:
    """Each row has one whole loss. A share 1 - kappa are paired, so the mean is the same sum."""
    return Weights(consistency=np.where(paired, 1 / delta, 0.0), anchor=np.where(paired, 0.0, w))


@dataclass(frozen=True)
class Paired:
    """A part of M in paired rows, with the consistency loss's weights, and the anchor's if any."""

    scored: Scored
    anchor_weights: Tensor | None

    @classmethod
    def of(cls, where: Bools, weights: Weights, x0: Ints) -> Self:
        anchor = weights.anchor[where]
        return cls(
            scored=Scored.of(where, weights.consistency, x0),
            anchor_weights=torch.from_numpy(anchor) if anchor.any() else None,
        )

    def term(self, *, consistency: PositionLoss, anchor: PositionLoss) -> Term:
        """Sum both losses in one term, so that a position is projected once."""
        if self.anchor_weights is None:
            return self.scored.term(consistency)
        ratios = self.anchor_weights / self.scored.weights
        return self.scored.term(divergences.Plus(consistency, anchor, ratios))


class Consistency(ConsistencySchedules):
    uses_target = True

    divergence: Divergence = "jsd"
    anchor: Divergence = "cross_entropy"
    # The anchor is cross-entropy for this fraction of the run, whatever `anchor` says.
    warm: Fraction = 0.0

    @property
    def has_schedule(self) -> bool:
        has_phases = self.begin > 0 or self.late_from < 1 or 0 < self.warm < 1
        return has_phases or self.delta_schedule != "random"

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> "ConsistencyExample":
        batch = self.in_blocks(batch)

        # 1. Draw the times s < t.
        paired_rows, t, s = self.draw_pairs(draws, moment)

        # 2. Corrupt: x_t ~ q(. | x0).
        xt = self.corrupt(batch, draws, t)

        # 3. Bridge: x_s ~ q(. | x_t, x0).
        xs = self.bridge(batch, draws, xt, t=t, s=s)

        # 4. Weigh: (1 - kappa) consistency + kappa anchor.
        paired = at_positions(paired_rows, batch.x0)
        delta = at_positions(t - s, batch.x0)
        w = at_positions(self.anchor_weight(t), batch.x0)
        if self.anchor_rows == "shared":
            weights = shared_weights(self.kappa_at(moment.progress), delta=delta, w=w)
        else:
            weights = split_weights(paired, delta=delta, w=w)

        at_s = Inputs.of(xs.ids, batch.attended, schedule.sigma(s), clean=batch.x0)
        return ConsistencyExample(
            xt=Inputs.of(xt.ids, batch.attended, schedule.sigma(t), clean=batch.x0),
            xs=at_s.select(torch.from_numpy(paired_rows)),
            anchored=Scored.of(~paired & xt.in_doubt, weights.anchor, batch.x0),
            revealed=Paired.of(paired & xt.in_doubt & ~xs.in_doubt, weights, batch.x0),
            open=Paired.of(paired & xs.in_doubt, weights, batch.x0),
            in_xs=torch.from_numpy(np.flatnonzero(xs.in_doubt[paired_rows])),
            divergence=self.divergence,
            anchor="cross_entropy" if moment.progress < self.warm else self.anchor,
        )

    def draw_pairs(self, draws: Draws, moment: Moment) -> Times:
        """Draw stratified times. Unpaired rows draw t as MDLM does, with s = 0."""
        anchors = self.anchors(draws.batch_size, moment)
        paired = draws.rows >= anchors
        delta = self.step_sizes(draws.per_row("delta"), moment.progress)
        u = draws.stratified("time", range(anchors, draws.batch_size))
        if self.pair_times == "all":
            t = self.draw_times(draws, range(anchors, draws.batch_size))
            delta = np.minimum(delta, t)
            s = t - delta
        elif self.anchor_rows == "shared" and self.times != "uniform":
            # These rows carry the anchor, so they take its times, as far as those are above delta.
            below = self.time_cdf(delta)
            s = np.maximum(self.time_quantile(below + (1 - below) * u) - delta, 0)
        else:
            s = (1 - delta) * u
        anchor_t = self.draw_times(draws, range(anchors))
        return Times(paired, t=np.where(paired, s + delta, anchor_t), s=np.where(paired, s, 0.0))

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(with_gradient=rows, forward_only=rows - self.anchors(rows, moment))

    @abstractmethod
    def corrupt(self, batch: Batch, draws: Draws, t: Floats) -> Noisy:
        """Draw x_t ~ q(. | x0). The positions that it leaves in doubt are M."""

    @abstractmethod
    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        """Draw x_s ~ q(. | x_t, x0)."""

    @abstractmethod
    def anchor_weight(self, t: Floats) -> Floats:
        """Return w(t)."""


@dataclass(frozen=True)
class ConsistencyExample:
    """x_t for all rows and x_s for the paired rows, with M in three parts."""

    xt: Inputs
    xs: Inputs
    # In the rows that have only an anchor.
    anchored: Scored
    # Where x_s shows the clean token, so that the target would predict it.
    revealed: Paired
    # The rest, which need the target network. `in_xs` is where they lie in the flattened x_s.
    open: Paired
    in_xs: Tensor
    divergence: Divergence
    anchor: Divergence

    @property
    def parts(self) -> tuple[Scored, Scored, Scored]:
        return self.anchored, self.revealed.scored, self.open.scored

    @property
    def projected(self) -> Passes:
        return Passes(with_gradient=sum(map(len, self.parts)), forward_only=len(self.in_xs))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        divergence = _DIVERGENCES[self.divergence]
        anchor = _DIVERGENCES[self.anchor].against_token

        # 5. Predict online: f(x_t), on all of M.
        states = online(self.xt, torch.cat([part.positions for part in self.parts]))

        # 6. Compare with x0, where that is the only goal.
        x0 = self.revealed.scored.tokens
        terms = [
            self.anchored.term(anchor(self.anchored.tokens)),
            self.revealed.term(consistency=divergence.against_token(x0), anchor=anchor(x0)),
        ]

        # 7. Compare the rest with the target, which has no gradient: f_target(x_s).
        if len(self.xs.ids):
            log_p = target.log_probabilities(target.states(self.xs, self.in_xs))
            x0 = self.open.scored.tokens
            consistency = divergence.against_target(log_p)
            terms.append(self.open.term(consistency=consistency, anchor=anchor(x0)))
        return online.compare(self.xt, states, terms)


class MaskedConsistency(Consistency, MaskedObjective):
    """M is the positions that are masked in x_t, and the anchor's weight is 1 / t."""

    def corrupt(self, batch: Batch, draws: Draws, t: Floats) -> Noisy:
        u = draws.per_position("noise", batch.length)
        return _with_masks(batch, masked.corrupt(batch.corruptible, t, u))

    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        u = draws.per_position("bridge", batch.length)
        return _with_masks(batch, masked.bridge(xt.in_doubt, t=t, s=s, u=u))

    def anchor_weight(self, t: Floats) -> Floats:
        return 1 / t


def _with_masks(batch: Batch, mask: Bools) -> Noisy:
    return Noisy(ids=np.where(mask, batch.tokenizer.mask, batch.x0), in_doubt=mask)


class UniformConsistency(Consistency, UniformObjective):
    """M is every position, so the anchor's weight 1 / t is capped, or it would reach 1,000."""

    # Off, the sampler and the bound take f as it is, and count a position's own token twice.
    leave_one_out: bool = True

    @property
    def predicts_posterior(self) -> bool:
        return self.leave_one_out

    def corrupt(self, batch: Batch, draws: Draws, t: Floats) -> Noisy:
        return Noisy(ids=corrupted(batch, draws, t, Uniform()), in_doubt=batch.corruptible)

    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        alphabet = alphabet_of(batch)
        xs = uniform.bridge(
            x0=batch.x0,
            xt=xt.ids,
            alpha_t=schedule.alpha(t),
            alpha_s=schedule.alpha(s),
            size=alphabet.size,
            u=draws.per_position("bridge", batch.length),
            random=alphabet.draw(draws.per_position("second replacement", batch.length)),
        )
        return Noisy(ids=np.where(batch.corruptible, xs, xt.ids), in_doubt=batch.corruptible)

    def anchor_weight(self, t: Floats) -> Floats:
        return np.minimum(1 / t, LARGEST_ANCHOR_WEIGHT)
