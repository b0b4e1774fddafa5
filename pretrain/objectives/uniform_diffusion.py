"""UDLM: the continuous-time bound of uniform noise, -alpha' / (K alpha) times `UniformBound`."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pretrain.data.batches import Batch
from pretrain.draws import Draws, Floats, Ints
from pretrain.flops import Passes
from pretrain.losses.divergences import UniformBound
from pretrain.losses.fused import Loss
from pretrain.network.inputs import Inputs
from pretrain.noise import schedule, uniform
from pretrain.noise.interface import Noise
from pretrain.noise.kinds import Uniform
from pretrain.objectives.interface import (
    Denoiser,
    Example,
    Moment,
    Objective,
    Scored,
    TrainingTimes,
)


def alphabet_of(batch: Batch) -> uniform.Alphabet:
    return uniform.Alphabet(batch.tokenizer.vocab_size, batch.tokenizer.mask_id)


def corrupted(batch: Batch, draws: Draws, t: Floats, noise: Noise) -> Ints:
    xt = noise.corrupt(batch.x0, t.reshape(len(t), -1), draws, alphabet_of(batch))
    return np.where(batch.corruptible, xt, batch.x0)


@dataclass(frozen=True)
class BoundExample:
    """`xt` and `alpha` are given for each scored position."""

    inputs: Inputs
    scored: Scored
    xt: Tensor
    alpha: Tensor
    size: int
    leave_one_out: bool

    @classmethod
    def of(
        cls,
        batch: Batch,
        inputs: Inputs,
        xt: Ints,
        alpha: Floats,
        d_alpha: Floats | float,
        *,
        leave_one_out: bool = False,
    ) -> Self:
        size = alphabet_of(batch).size
        where = batch.corruptible
        return cls(
            inputs=inputs,
            scored=Scored.of(where, -d_alpha / (size * alpha), batch.x0),
            xt=torch.from_numpy(xt[where]),
            alpha=torch.from_numpy(np.repeat(alpha, where.sum(1))),
            size=size,
            leave_one_out=leave_one_out,
        )

    @property
    def projected(self) -> Passes:
        return Passes(len(self.scored))

    def loss(self, online: Denoiser, target: Denoiser | None = None) -> Loss:
        bound = UniformBound(self.scored.tokens, self.xt, self.alpha, self.size, self.leave_one_out)
        return online.score(self.inputs, [self.scored.term(bound)])


class UniformLikelihood(Objective):
    """What all methods with uniform noise share: their likelihood bound."""

    noise = "uniform"

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        return self.bound_at(batch, draws, t=schedule.training_time(draws.stratified("time")))

    def bound_at(self, batch: Batch, draws: Draws, t: Floats) -> Example:
        alpha = schedule.alpha(t)
        xt = corrupted(batch, draws, t, Uniform())
        inputs = Inputs.of(xt, batch.attended, schedule.sigma(t))
        return BoundExample.of(
            batch,
            inputs,
            xt=xt,
            alpha=alpha,
            d_alpha=uniform.D_ALPHA,
            leave_one_out=self.predicts_posterior,
        )


class UniformObjective(TrainingTimes, UniformLikelihood):
    """The base of every uniform method but a distillation, which has times of its own."""


class UniformDiffusion(UniformObjective):
    @property
    def has_schedule(self) -> bool:
        return False

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        return self.bound_at(batch, draws, t=self.draw_times(draws))
