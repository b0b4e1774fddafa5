"""Self-distillation through time: one student step learns two of the teacher's.

The loss is the mean over masked positions of KL(student(x_t) || target). A position's target is
the teacher's distribution at the step that revealed it, or at the second if it stayed masked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.flops import Passes
from pretrain.losses.divergences import ReverseKL
from pretrain.losses.fused import Loss
from pretrain.network.inputs import Inputs
from pretrain.noise import masked
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Denoiser, Example, Moment, Scored
from pretrain.objectives.masked_diffusion import (
    MaskedLikelihood,
    masked_at_random_times,
    masked_inputs,
)
from pretrain.sampling.tokens import draw_tokens


@dataclass(frozen=True)
class SdttExample:
    """The teacher's first step reveals the scored positions at the indices `revealed`.

    `xs` still has masks there: the teacher draws those tokens, at the quantiles `u`.
    """

    xt: Inputs
    xs: Inputs
    scored: Scored
    revealed: Tensor
    u: Tensor

    @property
    def projected(self) -> Passes:
        scored = len(self.scored)
        return Passes(with_gradient=scored, forward_only=scored + len(self.revealed))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        # The teacher's first step draws the revealed tokens.
        positions = self.scored.positions[self.revealed]
        first_states = target.states(self.xt, positions)
        drawn = draw_tokens(target.head, first_states, self.u)
        ids = self.xs.ids.flatten().index_copy(0, positions, drawn)
        xs = replace(self.xs, ids=ids.view_as(self.xs.ids))
        # Its second step predicts the others.
        states = target.states(xs, self.scored.positions)
        states.index_copy_(0, self.revealed, first_states)
        log_p = target.log_probabilities(states)
        return online.score(self.xt, [self.scored.term(ReverseKL(log_p))])


class Sdtt(Distillation, MaskedLikelihood):
    teacher: str = "mdlm"
    # The teacher's step in the first round. By default it reveals about one token of a row.
    delta: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _whole_rows(self) -> Self:
        if self.block_length is not None:
            raise ValueError("SDTT distils whole rows, so it cannot take objective.block_length")
        return self

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(with_gradient=rows, forward_only=2 * rows)

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        mask, _ = masked_at_random_times(whole(), draws)
        return int(mask.sum())

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        mask, t = masked_at_random_times(batch, draws)
        first_delta = 1 / batch.length if self.delta is None else self.delta
        delta = first_delta * self.doubling(moment.progress)
        s = np.maximum(t - delta, 0)
        still_masked = masked.bridge(mask, t=t, s=s, u=draws.per_position("bridge", batch.length))
        revealed = mask & ~still_masked
        return SdttExample(
            xt=masked_inputs(batch, mask, t),
            xs=masked_inputs(batch, mask, s),
            scored=Scored.of(mask, np.ones(len(t)), batch.x0),
            revealed=torch.from_numpy(np.flatnonzero(revealed[mask])),
            u=torch.from_numpy(draws.per_position("token", batch.length)[revealed]),
        )


OBJECTIVE = Sdtt
