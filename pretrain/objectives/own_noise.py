"""Diffusion with another package's noise, which supplies the corruption and the bound."""

from abc import abstractmethod
from functools import partial

import numpy as np

from pretrain.data.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.losses.plain import PlainLoss
from pretrain.network.inputs import Inputs
from pretrain.noise import schedule
from pretrain.noise.interface import OWN_NOISE, Noise
from pretrain.objectives.interface import Example, Moment, Scored, TokenPrediction, TrainingTimes
from pretrain.objectives.uniform_diffusion import alphabet_of, corrupted


class NoiseObjective(TrainingTimes):
    """It trains on the bound's terms at `objective.times`, as masked diffusion does."""

    noise = OWN_NOISE

    @property
    @abstractmethod
    def noise_kind(self) -> Noise: ...

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        t = self.draw_times(draws)
        return self._bound_at(batch, draws, t, weights=np.ones_like(t))

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        t, weights = self.noise_kind.bound_times(draws.stratified("time"))
        return self._bound_at(batch, draws, t, weights=weights)

    def _bound_at(self, batch: Batch, draws: Draws, t: Floats, *, weights: Floats) -> Example:
        noise = self.noise_kind
        xt = corrupted(batch, draws, t, noise)
        where = batch.corruptible
        columns = (each[where][:, None] for each in (batch.x0, xt, schedule.at_positions(t, xt)))
        return TokenPrediction(
            Inputs.of(xt, batch.attended, schedule.sigma(t)),
            Scored.of(where, weights, batch.x0),
            criterion=PlainLoss.of(partial(noise.bound, alphabet=alphabet_of(batch)), *columns),
        )
