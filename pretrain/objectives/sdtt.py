"""Self-distillation through time: one student step learns two of the teacher's.

The loss is the mean over masked positions of KL(student(x_t) || target). A position's target is
the teacher's distribution at the step that revealed it, or at the second if it stayed masked.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.flops import Passes
from pretrain.network.losses import ReverseKL
from pretrain.network.vocabulary_head import Loss
from pretrain.noise import masked
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Denoiser, Example, Inputs, Moment, Scored
from pretrain.objectives.masked_diffusion import (
    MaskedObjective,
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
        return Passes(len(self.scored), len(self.scored) + len(self.revealed))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        positions = self.scored.positions[self.revealed]
        first = target.states(self.xt, positions)
        ids = self.xs.ids.flatten().index_copy(
            0, positions, draw_tokens(target.head, first, self.u)
        )
        states = target.states(
            replace(self.xs, ids=ids.view_as(self.xs.ids)), self.scored.positions
        )
        log_p = target.log_probabilities(states.index_copy_(0, self.revealed, first))
        return online.score(self.xt, [self.scored.term(ReverseKL(log_p))])


class Sdtt(Distillation, MaskedObjective):
    teacher: str = "mdlm"
    # The teacher's step in the first round. By default it reveals about one token of a row.
    delta: Annotated[float, Field(gt=0, le=1)] | None = None

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(rows, 2 * rows)

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        return int(masked_at_random_times(whole(), draws)[0].sum())

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        mask, t = masked_at_random_times(batch, draws)
        s = np.maximum(t - (self.delta or 1 / batch.length) * self.doubling(moment.progress), 0)
        revealed = mask & ~masked.bridge(mask, t, s, draws.per_position("bridge", batch.length))
        return SdttExample(
            masked_inputs(batch, mask, t),
            masked_inputs(batch, mask, s),
            Scored.of(mask, np.ones(len(t)), batch.x0),
            torch.from_numpy(np.flatnonzero(revealed[mask])),
            torch.from_numpy(draws.per_position("token", batch.length)[revealed]),
        )


OBJECTIVE = Sdtt
