"""MDLM with a capped weight: sum over masked i of -log f(x_t)_i[x0_i] min(1 / t, cap)."""

import numpy as np
from pydantic import PositiveFloat

from pretrain.extend import (
    Batch,
    Draws,
    Example,
    MaskedObjective,
    Moment,
    Scored,
    TokenPrediction,
    masked_at_random_times,
    masked_inputs,
)


class Capped(MaskedObjective):
    cap: PositiveFloat = 4.0

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        mask, t = masked_at_random_times(batch, draws)
        weights = np.minimum(1 / t, self.cap)
        return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, weights, batch.x0))
