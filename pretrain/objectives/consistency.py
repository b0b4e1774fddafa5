"""CDLM: predictions at x_t must agree with a target network's at a cleaner x_s.

With M the scored positions, delta = t - s, and x_s drawn from the exact bridge:

    consistency loss:  (1 / delta) sum_M D(f(x_t), stopgrad f_target(x_s))
    anchor loss:       w(t)        sum_M D(f(x_t), x0)
    loss = (1 - kappa) consistency + kappa anchor

Rows are either shared by both losses, or split between them in the ratio of those weights.
`Consistency.example` is one step's loss. The masked and the uniform subclass supply `corrupt`,
`bridge` and w(t). The trainer divides by the batch's tokens, and moves the target after the update.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.flops import Passes
from pretrain.losses import divergences
from pretrain.losses.divergences import PositionLoss
from pretrain.losses.fused import Loss, Term
from pretrain.noise import schedule
from pretrain.objectives.consistency_schedules import ConsistencySchedules
from pretrain.objectives.interface import Denoiser, Inputs, Moment, Scored
from pretrain.settings import Fraction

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
    """Each row's t and s [B]. The rows that are not `paired` have only an anchor, and s = 0."""

    paired: Bools
    t: Floats
    s: Floats


class Noisy(NamedTuple):
    """Noisy ids [B, L], and the positions at which they leave the clean token in doubt."""

    ids: Ints
    in_doubt: Bools


@dataclass(frozen=True)
class ConsistencyExample:
    """x_t for all rows and x_s for the paired rows, with M in three parts."""

    xt: Inputs
    xs: Inputs
    # In the rows that have only an anchor.
    anchored: Scored
    # In paired rows, where x_s shows the clean token, so that the target would predict it.
    revealed: Scored
    # The rest, which need the target network. `in_xs` is where they lie in the flattened x_s.
    open: Scored
    in_xs: Tensor
    # For each row [B], the anchor's weight over the consistency loss's. None unless rows have both.
    anchor_ratios: Tensor | None
    finish: Callable[["ConsistencyExample", Denoiser, Denoiser], Loss]

    @property
    def projected(self) -> Passes:
        scored = len(self.anchored) + len(self.revealed) + len(self.open)
        return Passes(with_gradient=scored, forward_only=len(self.open))

    def paired_term(self, part: Scored, consistency: PositionLoss, anchor: _Forms) -> Term:
        """The consistency loss on a part of M, and the anchor loss too if the rows have both."""
        if self.anchor_ratios is None:
            return part.term(consistency)
        ratios = self.anchor_ratios[part.positions // self.xt.ids.shape[1]]
        return part.term(divergences.Plus(consistency, anchor.against_token(part.tokens), ratios))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        return self.finish(self, online, target)


class Consistency(ConsistencySchedules):
    uses_target = True

    divergence: Divergence = "jsd"
    anchor: Divergence = "cross_entropy"
    # The anchor is cross-entropy for this fraction of the run, whatever `anchor` says.
    warm: Fraction = 0.0

    @property
    def has_schedule(self) -> bool:
        return self.late_from < 1 or self.delta_schedule != "random" or 0 < self.warm < 1

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> ConsistencyExample:
        """Parts 1 to 3 run now, on the host. `finish` gets the result once it is on the device."""
        # 1. Draw the times s < t.
        paired, t, s = self.draw_pairs(draws, moment)
        delta = t - s
        kappa = self.kappa_at(moment.progress)
        weights = np.where(paired, 1 / delta, self.anchor_weight(t))
        anchor_ratios = None
        if self.anchor_rows == "shared" and 0 < kappa < 1:
            weights = (1 - kappa) / delta
            anchor_ratios = torch.from_numpy(kappa * self.anchor_weight(t) / weights)

        # 2. Corrupt: x_t ~ q(. | x0).
        xt = self.corrupt(batch, draws, t)

        # 3. Bridge: x_s ~ q(. | x_t, x0).
        xs = self.bridge(batch, draws, xt, t=t, s=s)
        anchored = xt.in_doubt & ~paired[:, None]
        revealed = xt.in_doubt & ~xs.in_doubt & paired[:, None]
        still_open = xs.in_doubt & paired[:, None]

        def finish(rows: ConsistencyExample, online: Denoiser, target: Denoiser) -> Loss:
            # 4. Predict online: f(x_t), on all of M.
            scored = (rows.anchored, rows.revealed, rows.open)
            states = online(rows.xt, torch.cat([part.positions for part in scored]))

            # 5. Predict with the target, without a gradient: f_target(x_s).
            has_pairs = len(rows.xs.ids) > 0
            if has_pairs:
                log_p = target.log_probabilities(target.states(rows.xs, rows.in_xs))

            # 6. Compare.
            anchor = _DIVERGENCES["cross_entropy" if moment.progress < self.warm else self.anchor]
            divergence = _DIVERGENCES[self.divergence]
            terms = [
                rows.anchored.term(anchor.against_token(rows.anchored.tokens)),
                rows.paired_term(
                    rows.revealed, divergence.against_token(rows.revealed.tokens), anchor
                ),
            ]
            if has_pairs:
                terms.append(rows.paired_term(rows.open, divergence.against_target(log_p), anchor))
            return online.compare(rows.xt, states, terms)

        at_s = Inputs.of(xs.ids, batch.attended, schedule.sigma(s))
        return ConsistencyExample(
            xt=Inputs.of(xt.ids, batch.attended, schedule.sigma(t)),
            xs=at_s.select(torch.from_numpy(paired)),
            anchored=Scored.of(anchored, weights, batch.x0),
            revealed=Scored.of(revealed, weights, batch.x0),
            open=Scored.of(still_open, weights, batch.x0),
            in_xs=torch.from_numpy(np.flatnonzero(still_open[paired])),
            anchor_ratios=anchor_ratios,
            finish=finish,
        )

    def draw_pairs(self, draws: Draws, moment: Moment) -> Times:
        """Unpaired rows draw t as MDLM does, and paired ones t >= delta. Both are stratified."""
        anchors = self.anchors(draws.batch_size, moment)
        paired = draws.rows >= anchors
        delta = self.step_sizes(draws.per_row("delta"), moment.progress)
        u = draws.stratified("time", range(anchors, draws.batch_size))
        if self.anchor_rows == "shared" and self.times != "uniform":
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
        """x_t ~ q(. | x0). The positions that it leaves in doubt are M."""

    @abstractmethod
    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        """x_s ~ q(. | x_t, x0)."""

    @abstractmethod
    def anchor_weight(self, t: Floats) -> Floats:
        """w(t)."""
