"""The autoregressive baseline: loss = sum over i of -log f(x0_<i)[x0_i]."""

import numpy as np

from pretrain.data.batches import Batch
from pretrain.draws import Bools, Draws, Ints
from pretrain.network.inputs import Inputs
from pretrain.objectives.interface import Example, Moment, Objective, Scored, TokenPrediction


class Autoregressive(Objective):
    noise = "none"

    @property
    def has_schedule(self) -> bool:
        return False

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        return self.likelihood_example(batch, draws)

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        predicts, following = next_tokens(batch)
        scored = Scored.of(predicts, np.ones(len(batch.x0)), following)
        return TokenPrediction(Inputs.of(batch.x0, batch.attended), scored)


def next_tokens(batch: Batch) -> tuple[Bools, Ints]:
    """Return the positions before those that a diffusion model would score, and the next tokens.

    A row's first token is certain.
    """
    predicts = np.roll(batch.corruptible, -1, axis=1)
    predicts[:, -1] = False
    return predicts, np.roll(batch.x0, -1, axis=1)
