"""Discrete consistency distillation: KL(student(x_t) || teacher(x_s)) at every position.

x_t and x_s are argmaxes of one Gaussian latent at two levels, a step delta apart.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from pretrain.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.flops import Passes
from pretrain.losses.divergences import ReverseKL
from pretrain.losses.fused import Loss
from pretrain.network.inputs import Inputs
from pretrain.noise import gaussian, schedule
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.duo import Gamma, GaussianLevels
from pretrain.objectives.interface import Denoiser, Example, Moment, Scored
from pretrain.objectives.uniform_diffusion import alphabet_of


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


OBJECTIVE = Dcd
