"""CDLM: predictions at x_t must agree with a target network's at a cleaner x_s.

With M the scored positions, delta = t - s, and x_s drawn from the exact bridge:

    consistency row:  (1 / delta) sum_M D(f(x_t), stopgrad f_target(x_s))
    anchor row:       w(t)        sum_M D(f(x_t), x0)

A fraction kappa of the rows are anchors, which has the expectation of weighting the two losses.
This file has what masked and uniform CDLM share: the schedules, the times and the loss.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats
from pretrain.flops import Passes
from pretrain.network import losses
from pretrain.network.vocabulary_head import Loss
from pretrain.noise import schedule
from pretrain.objectives.interface import Denoiser, Inputs, Moment, Objective, Scored, stage
from pretrain.settings import Count, Fraction

STAGES = 5

StepSize = Annotated[float, Field(gt=0)]
Divergence = Literal["jsd", "forward_kl", "cross_entropy", "reverse_kl"]


class _Forms(NamedTuple):
    against_token: Callable[..., losses.PositionLoss]
    against_target: Callable[..., losses.PositionLoss]


# Forward KL is KL(target || online), which against a token is cross-entropy.
_DIVERGENCES = {
    "jsd": _Forms(losses.OneHotJSD, losses.JSD),
    "forward_kl": _Forms(losses.CrossEntropy, losses.ForwardKL),
    "cross_entropy": _Forms(losses.CrossEntropy, losses.ForwardKL),
    "reverse_kl": _Forms(losses.SmoothedReverseKL, losses.ReverseKL),
}


class Times(NamedTuple):
    """Each row's t and s. The rows that are not `paired` are anchors, and have s = 0."""

    paired: Bools
    t: Floats
    s: Floats


@dataclass(frozen=True)
class ConsistencyExample:
    """x_t for all rows and x_s for the consistency rows, with M in three parts.

    A position `revealed` in x_s has its true token as the target, so only the `open` ones need
    the target's projection. `in_xs` is where those lie in the flattened x_s.
    """

    xt: Inputs
    xs: Inputs
    anchored: Scored
    revealed: Scored
    open: Scored
    in_xs: Tensor
    divergence: Divergence
    anchor: Divergence

    @property
    def projected(self) -> Passes:
        return Passes(len(self.anchored) + len(self.revealed) + len(self.open), len(self.open))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        anchor, divergence = _DIVERGENCES[self.anchor], _DIVERGENCES[self.divergence]
        terms = [
            self.anchored.term(anchor.against_token(self.anchored.tokens)),
            self.revealed.term(divergence.against_token(self.revealed.tokens)),
        ]
        if len(self.xs.ids):
            log_p = target.log_probabilities(target.states(self.xs, self.in_xs))
            terms.append(self.open.term(divergence.against_target(log_p)))
        return online.score(self.xt, terms)


class Consistency(Objective):
    uses_target = True

    kappa: Fraction = 0.4
    delta_min: StepSize = 1 / 8
    delta_max: StepSize = 5 / 8
    delta_schedule: Literal["random", "staged", "increasing", "decreasing"] = "random"
    divergence: Divergence = "jsd"
    anchor: Divergence = "jsd"
    # The anchor is cross-entropy for this fraction of the run, whatever `anchor` says.
    warm: Fraction = 0.0
    # From `late_from` on, kappa and delta_max move linearly to their late values, and the target
    # is no longer an average but a hard copy, taken `late_copies` times.
    late_from: Fraction = 1.0
    late_kappa: Fraction = 0.2
    late_delta_max: StepSize = 3 / 8
    late_copies: Count = 5

    @model_validator(mode="after")
    def _steps_fit(self) -> Self:
        for key in ["delta_max", *["late_delta_max"] * (self.late_from < 1)]:
            if getattr(self, key) > 1:
                raise ValueError(f"objective.{key} is above 1, which would give s = t - delta < 0")
            if getattr(self, key) < self.delta_min:
                raise ValueError(f"objective.{key} is below objective.delta_min")
        return self

    def _late(self, progress: float) -> float:
        """How far the late phase has come, from 0 to 1."""
        return (
            (progress - self.late_from) / (1 - self.late_from) if progress > self.late_from else 0
        )

    def target_decay(self, before: float, after: float, rate: float) -> float:
        if after < self.late_from or self.late_from == 1:
            return rate
        stages = {stage(self._late(progress), self.late_copies) for progress in (before, after)}
        return 0.0 if before < self.late_from or len(stages) > 1 else 1.0

    def anchors(self, rows: int, moment: Moment) -> int:
        """kappa * rows, rounded at random so that the mean is exact."""
        kappa = self.kappa + (self.late_kappa - self.kappa) * self._late(moment.progress)
        return min(int(kappa * rows + moment.coin), rows)

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(rows, rows - self.anchors(rows, moment))

    def step_sizes(self, u: Floats, progress: float) -> Floats:
        most = self.delta_max + (self.late_delta_max - self.delta_max) * self._late(progress)
        heights: dict[str, Floats | float] = {
            "random": u,
            "staged": stage(progress, STAGES) / (STAGES - 1),
            "increasing": progress,
            "decreasing": 1 - progress,
        }
        height = np.broadcast_to(heights[self.delta_schedule], u.shape)
        return self.delta_min + (most - self.delta_min) * height

    def times(self, draws: Draws, moment: Moment) -> Times:
        """Anchors draw t as MDLM does, and the others t ~ U[delta, 1]; each group is stratified."""
        anchors = self.anchors(draws.batch_size, moment)
        paired = draws.rows >= anchors
        delta = self.step_sizes(draws.per_row("delta"), moment.progress)
        s = (1 - delta) * draws.stratified("time", range(anchors, draws.batch_size))
        anchor_t = schedule.training_time(draws.stratified("time", range(anchors)))
        return Times(paired, np.where(paired, s + delta, anchor_t), np.where(paired, s, 0.0))

    def pair(
        self,
        batch: Batch,
        moment: Moment,
        paired: Bools,
        inputs: tuple[Inputs, Inputs],
        weights: Floats,
        scored: Bools,
        open_at_s: Bools,
    ) -> ConsistencyExample:
        (xt, xs), rows = inputs, paired[:, None]
        return ConsistencyExample(
            xt,
            xs.select(torch.from_numpy(paired)),
            anchored=Scored.of(scored & ~rows, weights, batch.x0),
            revealed=Scored.of(scored & ~open_at_s & rows, weights, batch.x0),
            open=Scored.of(open_at_s & rows, weights, batch.x0),
            in_xs=torch.from_numpy(np.flatnonzero(open_at_s[paired])),
            divergence=self.divergence,
            anchor="cross_entropy" if moment.progress < self.warm else self.anchor,
        )
