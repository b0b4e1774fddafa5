"""Masked CDLM: predictions at x_t must agree with a target network's at a cleaner x_s.

With M the positions masked in x_t, delta = t - s, and x_s drawn from the exact bridge:

    consistency row:  (1 / delta) sum_M JSD(f(x_t), stopgrad f_target(x_s))
    anchor row:       (1 / t)     sum_M D(f(x_t), x0)

A fraction kappa of the rows are anchors, which has the expectation of weighting the two losses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.flops import Passes
from pretrain.network.losses import (
    JSD,
    CrossEntropy,
    ForwardKL,
    OneHotJSD,
    PositionLoss,
    ReverseKL,
    SmoothedReverseKL,
)
from pretrain.network.vocabulary_head import Loss, Term
from pretrain.noise import masked
from pretrain.objectives.interface import Denoiser, Example, Inputs, Moment, Scored
from pretrain.objectives.masked_diffusion import MaskedDiffusion, masked_inputs
from pretrain.settings import Fraction

STAGES = 5

Divergence = Literal["jsd", "forward_kl", "cross_entropy", "reverse_kl"]

# Each divergence against a distribution, and against a token. Forward KL is KL(target || online).
_AGAINST_TARGET: dict[str, Callable[..., PositionLoss]] = {
    "jsd": JSD,
    "forward_kl": ForwardKL,
    "cross_entropy": ForwardKL,
    "reverse_kl": ReverseKL,
}
_AGAINST_TOKEN: dict[str, Callable[..., PositionLoss]] = {
    "jsd": OneHotJSD,
    "forward_kl": CrossEntropy,
    "cross_entropy": CrossEntropy,
    "reverse_kl": SmoothedReverseKL,
}


@dataclass(frozen=True)
class ConsistencyExample:
    """x_t for all rows and x_s for the consistency rows, with M in three parts.

    A position `revealed` in x_s has its true token as the target, so only those `still_masked`
    need the target's projection. `in_xs` is where those lie in the flattened x_s.
    """

    xt: Inputs
    xs: Inputs
    anchored: Scored
    revealed: Scored
    still_masked: Scored
    in_xs: Tensor
    divergence: Divergence
    anchor: Divergence

    @property
    def projected(self) -> Passes:
        soft = len(self.still_masked)
        return Passes(len(self.anchored) + len(self.revealed) + soft, soft)

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        anchor, against_token = _AGAINST_TOKEN[self.anchor], _AGAINST_TOKEN[self.divergence]
        terms = [
            Term(self.anchored.positions, self.anchored.weights, anchor(self.anchored.tokens)),
            Term(
                self.revealed.positions, self.revealed.weights, against_token(self.revealed.tokens)
            ),
        ]
        if len(self.xs.ids):
            with torch.no_grad():
                states = target(self.xs).flatten(0, 1)[self.in_xs]
            loss = _AGAINST_TARGET[self.divergence](
                lambda chunk: target.head.logits(states[chunk]).log_softmax(1)
            )
            terms.append(Term(self.still_masked.positions, self.still_masked.weights, loss))
        return online.head(online(self.xt), terms)


class Consistency(MaskedDiffusion):
    uses_target = True

    kappa: Fraction = 0.4
    delta_min: Annotated[float, Field(gt=0)] = 1 / 8
    delta_max: Annotated[float, Field(gt=0)] = 5 / 8
    delta_schedule: Literal["random", "staged", "increasing", "decreasing"] = "random"
    divergence: Divergence = "jsd"
    anchor: Divergence = "jsd"
    # The anchor is cross-entropy for this fraction of the run, whatever `anchor` says.
    warm: Fraction = 0.0

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.delta_min > self.delta_max:
            raise ValueError("objective.delta_min is above objective.delta_max")
        if self.delta_max > 1:
            raise ValueError("objective.delta_max is above 1, which would give s = t - delta < 0")
        return self

    def step_sizes(self, u: Floats, progress: float) -> Floats:
        heights: dict[str, Floats | float] = {
            "random": u,
            "staged": min(int(progress * STAGES), STAGES - 1) / (STAGES - 1),
            "increasing": progress,
            "decreasing": 1 - progress,
        }
        height = heights[self.delta_schedule]
        return self.delta_min + (self.delta_max - self.delta_min) * np.broadcast_to(height, u.shape)

    def anchors(self, rows: int, moment: Moment) -> int:
        """kappa * rows, rounded at random so that the mean is exact."""
        return min(int(self.kappa * rows + moment.coin), rows)

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(rows, rows - self.anchors(rows, moment))

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        anchors = self.anchors(draws.batch_size, moment)
        paired = draws.rows >= anchors
        delta = self.step_sizes(draws.per_row("delta"), moment.progress)
        t = np.where(
            paired,
            delta + (1 - delta) * draws.stratified("time", range(anchors, draws.batch_size)),
            masked.training_time(draws.stratified("time", range(anchors))),
        )
        s = np.where(paired, t - delta, 0.0)
        mask_t = masked.corrupt(batch.corruptible, t, draws.per_position("noise", batch.length))
        mask_s = masked.bridge(mask_t, t, s, draws.per_position("bridge", batch.length))

        weights = 1 / (t - s)
        return ConsistencyExample(
            xt=masked_inputs(batch, mask_t, t),
            xs=masked_inputs(batch, mask_s, s).select(torch.from_numpy(paired)),
            anchored=Scored.of(mask_t & ~paired[:, None], weights, batch.x0),
            revealed=Scored.of(mask_t & ~mask_s & paired[:, None], weights, batch.x0),
            still_masked=Scored.of(mask_s, weights, batch.x0),
            in_xs=torch.from_numpy(np.flatnonzero(mask_s[paired])),
            divergence=self.divergence,
            anchor="cross_entropy" if moment.progress < self.warm else self.anchor,
        )


OBJECTIVE = Consistency
