"""DUO: UDLM's loss, with a curriculum in which the network sees a softened Gaussian latent.

The curriculum's loss is biased, and is not a bound. Later steps and all evaluation use UDLM's.
"""

from dataclasses import replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from pretrain.data.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.formats.settings import Fraction
from pretrain.network.inputs import Inputs
from pretrain.noise import gaussian
from pretrain.objectives.interface import Example, Moment, TrainingTimes
from pretrain.objectives.uniform_diffusion import BoundExample, UniformLikelihood, alphabet_of

# At a temperature of 0.001, the fourth largest entry has no weight that float32 can hold.
RIVALS = 3

Gamma = Annotated[float, Field(ge=-4.5, le=4)]


class GaussianLevels(UniformLikelihood):
    """A range of gamma, stated for GPT-2's tokens. Other vocabularies get the same alphas."""

    gamma_min: Gamma
    gamma_max: Gamma

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.gamma_min >= self.gamma_max:
            raise ValueError("objective.gamma_min must be below objective.gamma_max")
        return self

    def levels(self, t: Floats, size: int) -> tuple[Floats, Floats, Floats]:
        """Return gamma, alpha and d alpha / d t at the times t."""
        low = gaussian.carried_over(self.gamma_min, size)
        high = gaussian.carried_over(self.gamma_max, size)
        gamma = low + t * (high - low)
        alpha, d_alpha = gaussian.transformation(gamma, size)
        return gamma, alpha, d_alpha * (high - low)


class Duo(TrainingTimes, GaussianLevels):
    gamma_min: Gamma = -3.55
    gamma_max: Gamma = -1.85
    curriculum: Fraction = 0.5
    temperature: Annotated[float, Field(gt=0, le=0.01)] = 0.001

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        t = self.draw_times(draws)
        if moment.progress >= self.curriculum:
            return self.bound_at(batch, draws, t)
        alphabet = alphabet_of(batch)
        gamma, alpha, d_alpha = self.levels(t, alphabet.size)
        latent = gaussian.Latent.draw(batch.x0, alphabet, draws, others=RIVALS)
        mixture = latent.softmax(gamma, self.temperature)
        # A position that takes no noise has all its weight on the first entry, which is x0.
        mixture[~batch.corruptible] = np.arange(mixture.shape[-1]) == 0
        inputs = Inputs.of(latent.tokens, batch.attended, -np.log(alpha))
        inputs = replace(inputs, mixture=torch.from_numpy(mixture).float())
        return BoundExample.of(batch, inputs, xt=latent.argmax(gamma), alpha=alpha, d_alpha=d_alpha)
