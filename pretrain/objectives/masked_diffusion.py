"""MDLM: loss = sum over masked i of -log f(x_t)_i[x0_i] / t."""

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats
from pretrain.noise import masked
from pretrain.objectives.interface import (
    Example,
    Inputs,
    Moment,
    Objective,
    Scored,
    TokenPrediction,
)


def masked_inputs(batch: Batch, mask: Bools, t: Floats) -> Inputs:
    xt = np.where(mask, batch.tokenizer.mask_id or 0, batch.x0)
    return Inputs.of(xt, batch.attended, masked.sigma(t))


def nelbo(batch: Batch, mask: Bools, t: Floats) -> TokenPrediction:
    return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0))


class MaskedDiffusion(Objective):
    noise = "masked"

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        t = masked.training_time(draws.stratified("time"))
        mask = masked.corrupt(batch.corruptible, t, draws.per_position("noise", batch.length))
        return nelbo(batch, mask, t)

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """The same bound with less variance: mask exactly k ~ U{1..n} tokens, and weigh by n / k.

        With weights of 1 / t, most of the variance is in how many tokens a small t happens to mask.
        """
        n = batch.corruptible.sum(axis=1)
        k = 1 + (draws.stratified("time") * n).astype(np.int64)
        u = draws.per_position("noise", batch.length)
        mask, t = masked.corrupt_exactly(batch.corruptible, k, u)
        return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, n / k, batch.x0))


OBJECTIVE = MaskedDiffusion
