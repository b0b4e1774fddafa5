"""Masked CDLM: M is the positions masked in x_t, and an anchor's weight is 1 / t."""

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.noise import masked
from pretrain.objectives.consistency import Consistency
from pretrain.objectives.interface import Example, Moment
from pretrain.objectives.masked_diffusion import MaskedObjective, masked_inputs


class MaskedConsistency(Consistency, MaskedObjective):
    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        paired, t, s = self.times(draws, moment)
        mask_t = masked.corrupt(batch.corruptible, t, draws.per_position("noise", batch.length))
        mask_s = masked.bridge(mask_t, t, s, draws.per_position("bridge", batch.length))
        inputs = masked_inputs(batch, mask_t, t), masked_inputs(batch, mask_s, s)
        return self.pair(batch, moment, paired, inputs, 1 / (t - s), mask_t, mask_s)


OBJECTIVE = MaskedConsistency
