"""Uniform CDLM: M is every position, so an anchor's 1 / t is capped, or it would reach 1,000."""

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.noise import schedule, uniform
from pretrain.objectives.consistency import Consistency
from pretrain.objectives.interface import Example, Inputs, Moment
from pretrain.objectives.uniform_diffusion import UniformObjective, alphabet_of, corrupted

LARGEST_ANCHOR_WEIGHT = 8


class UniformConsistency(Consistency, UniformObjective):
    # Off, the sampler and the bound take f as it is, and count a position's own token twice.
    leave_one_out: bool = True

    @property
    def predicts_posterior(self) -> bool:
        return self.leave_one_out

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        paired, t, s = self.times(draws, moment)
        alphabet, alpha_t, alpha_s = alphabet_of(batch), schedule.alpha(t), schedule.alpha(s)
        xt = corrupted(batch, draws, alpha_t)
        u = draws.per_position("bridge", batch.length)
        random = alphabet.draw(draws.per_position("second replacement", batch.length))
        xs = uniform.bridge(batch.x0, xt, alpha_t, alpha_s, alphabet.size, u, random)
        inputs = (
            Inputs.of(xt, batch.attended, schedule.sigma(t)),
            Inputs.of(np.where(batch.corruptible, xs, xt), batch.attended, schedule.sigma(s)),
        )
        weights = np.where(paired, 1 / (t - s), np.minimum(1 / t, LARGEST_ANCHOR_WEIGHT))
        return self.pair(
            batch, moment, paired, inputs, weights, batch.corruptible, batch.corruptible
        )


OBJECTIVE = UniformConsistency
