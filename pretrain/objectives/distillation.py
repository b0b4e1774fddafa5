"""SDTT and DCD. Each round doubles the step, and takes the last student as its teacher."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from pretrain.data.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.flops import Passes
from pretrain.losses.divergences import ReverseKL
from pretrain.losses.fused import Loss
from pretrain.network.inputs import Inputs
from pretrain.noise import gaussian, masked, schedule
from pretrain.objectives.duo import Gamma, GaussianLevels
from pretrain.objectives.interface import Denoiser, Example, Moment, Objective, Scored, stage
from pretrain.objectives.masked_diffusion import (
    MaskedLikelihood,
    masked_at_random_times,
    masked_inputs,
)
from pretrain.objectives.uniform_diffusion import alphabet_of
from pretrain.sampling.tokens import draw_tokens


class Distillation(Objective):
    uses_target = True

    rounds: Annotated[int, Field(ge=1, le=20)] = 5
    # Without `init_from`, this recipe is trained first, on this share of the budget.
    teacher: str
    teacher_share: Annotated[float, Field(gt=0, lt=1)] = 2 / 3

    def doubling(self, progress: float) -> int:
        return 1 << stage(progress, self.rounds)

    def target_decay(self, before: float, after: float, rate: float) -> float:
        return 1.0 if stage(before, self.rounds) == stage(after, self.rounds) else 0.0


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
    """Self-distillation through time: one student step learns two of the teacher's.

    The loss is the mean over masked positions of KL(student(x_t) || target). A position's target
    is the teacher's distribution at the step that revealed it, or else at the second step.
    """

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


@dataclass(frozen=True)
class DcdExample:
    xt: Inputs
    xs: Inputs
    scored: Scored

    @property
    def projected(self) -> Passes:
        return Passes(with_gradient=len(self.scored), forward_only=len(self.scored))

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        assert target is not None
        log_p = target.log_probabilities(target.states(self.xs, self.scored.positions))
        return online.score(self.xt, [self.scored.term(ReverseKL(log_p))])


class Dcd(Distillation, GaussianLevels):
    """Discrete consistency distillation: KL(student(x_t) || teacher(x_s)) at every position.

    x_t and x_s are argmaxes of one Gaussian latent at two levels, a step delta apart.
    """

    teacher: str = "duo"
    gamma_min: Gamma = -4.0
    gamma_max: Gamma = -1.0
    delta: Annotated[float, Field(gt=0)] = 1 / 512

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.delta * self.doubling(1.0) > 1:
            raise ValueError(
                "objective.delta doubles past 1 within objective.rounds, which would give s < 0"
            )
        return self

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(with_gradient=rows, forward_only=rows)

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        alphabet = alphabet_of(batch)
        delta = self.delta * self.doubling(moment.progress)
        t = np.minimum(schedule.training_time(draws.stratified("time")) + delta, 1)
        latent = gaussian.Latent.draw(batch.x0, alphabet, draws, others=1)

        def at(time: Floats) -> Inputs:
            gamma, alpha, _ = self.levels(time, alphabet.size)
            ids = np.where(batch.corruptible, latent.argmax(gamma), batch.x0)
            return Inputs.of(ids, batch.attended, -np.log(alpha))

        scored = Scored.of(batch.corruptible, np.ones(len(t)), batch.x0)
        return DcdExample(xt=at(t), xs=at(t - delta), scored=scored)
