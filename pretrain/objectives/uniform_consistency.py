"""Uniform CDLM: M is every position, so an anchor's 1 / t is capped, or it would reach 1,000."""

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Draws, Floats
from pretrain.noise import schedule, uniform
from pretrain.objectives.consistency import Consistency, Noisy
from pretrain.objectives.uniform_diffusion import UniformObjective, alphabet_of, corrupted

LARGEST_ANCHOR_WEIGHT = 8


class UniformConsistency(Consistency, UniformObjective):
    # Off, the sampler and the bound take f as it is, and count a position's own token twice.
    leave_one_out: bool = True

    @property
    def predicts_posterior(self) -> bool:
        return self.leave_one_out

    def corrupt(self, batch: Batch, draws: Draws, t: Floats) -> Noisy:
        return Noisy(ids=corrupted(batch, draws, schedule.alpha(t)), in_doubt=batch.corruptible)

    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        alphabet = alphabet_of(batch)
        xs = uniform.bridge(
            x0=batch.x0,
            xt=xt.ids,
            alpha_t=schedule.alpha(t),
            alpha_s=schedule.alpha(s),
            size=alphabet.size,
            u=draws.per_position("bridge", batch.length),
            random=alphabet.draw(draws.per_position("second replacement", batch.length)),
        )
        return Noisy(ids=np.where(batch.corruptible, xs, xt.ids), in_doubt=batch.corruptible)

    def anchor_weight(self, t: Floats) -> Floats:
        return np.minimum(1 / t, LARGEST_ANCHOR_WEIGHT)


OBJECTIVE = UniformConsistency
