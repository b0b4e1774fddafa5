"""MDLM with the focal loss: sum over masked i of -(1 - p_i)^gamma log p_i / t."""

import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from pretrain.extend import (
    Batch,
    Draws,
    Example,
    MaskedObjective,
    Moment,
    PlainLoss,
    Scored,
    TokenPrediction,
    masked_at_random_times,
    masked_inputs,
)


class Focal(MaskedObjective):
    gamma: float = Field(default=2.0, ge=1)

    def focal(self, logits: Tensor, tokens: Tensor) -> Tensor:
        surprise = F.cross_entropy(logits, tokens, reduction="none")
        p = (-surprise).exp()
        return (1 - p) ** self.gamma * surprise

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        mask, t = masked_at_random_times(batch, draws)
        scored = Scored.of(mask, 1 / t, batch.x0)
        criterion = PlainLoss.of(self.focal, scored.tokens)
        return TokenPrediction(masked_inputs(batch, mask, t), scored, criterion=criterion)
