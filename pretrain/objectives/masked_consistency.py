"""Masked CDLM: M is the positions masked in x_t, and an anchor's weight is 1 / t."""

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats
from pretrain.noise import masked
from pretrain.objectives.consistency import Consistency, Noisy
from pretrain.objectives.masked_diffusion import MaskedObjective


class MaskedConsistency(Consistency, MaskedObjective):
    def corrupt(self, batch: Batch, draws: Draws, t: Floats) -> Noisy:
        u = draws.per_position("noise", batch.length)
        return _with_masks(batch, masked.corrupt(batch.corruptible, t, u))

    def bridge(self, batch: Batch, draws: Draws, xt: Noisy, *, t: Floats, s: Floats) -> Noisy:
        u = draws.per_position("bridge", batch.length)
        return _with_masks(batch, masked.bridge(xt.in_doubt, t=t, s=s, u=u))

    def anchor_weight(self, t: Floats) -> Floats:
        return 1 / t


def _with_masks(batch: Batch, mask: Bools) -> Noisy:
    return Noisy(ids=np.where(mask, batch.tokenizer.mask, batch.x0), in_doubt=mask)


OBJECTIVE = MaskedConsistency
