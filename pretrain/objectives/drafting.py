"""One network as an autoregressive and a block model, as in Nemotron-Labs-Diffusion and TiDAR.

    loss = sum over i of -log f(x0_<i)[x0_i]
           + weight * sum over b and masked i in b of -log f(x_t^b, x0^<b)_i[x0_i] / t_b

Both come from one pass over a doubled row, whose clean half is causal.
"""

from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from pretrain.data.batches import Batch
from pretrain.draws import Draws
from pretrain.flops import Passes
from pretrain.formats.settings import Fraction, Rate
from pretrain.network.config import Pattern
from pretrain.noise import schedule
from pretrain.noise.interface import NoiseKind
from pretrain.noise.kinds import Drafting
from pretrain.objectives.autoregressive import Autoregressive, next_tokens
from pretrain.objectives.interface import Example, Moment, Scored, TokenPrediction
from pretrain.objectives.masked_diffusion import block_shares, masked_at, masked_inputs


class AutoregressiveDrafting(Autoregressive):
    """Its likelihood is the causal half's, which never sees a mask."""

    draft_length: Annotated[int, Field(ge=2, le=32)] = 4
    # The share of the budget before which this is the plain autoregressive loss, at its cost.
    begin: Rate = 0.85
    weight: PositiveFloat = 0.3
    # The share of the blocks that are all masks, as `verify` sees them. The others have uniform t.
    whole_blocks: Fraction = 0.75

    @property
    def noise_kind(self) -> NoiseKind:
        return Drafting()

    @property
    def pattern(self) -> Pattern:
        return Pattern("causal", draft_length=self.draft_length)

    @property
    def has_schedule(self) -> bool:
        return self.begin > 0

    @property
    def changes_at(self) -> float | None:
        return self.begin or None

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(rows, doubled=rows if moment.progress >= self.begin else 0)

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        if moment.progress < self.begin:
            return super().example(batch, draws, moment)
        size = self.draft_length
        shares = block_shares(draws, batch.length, size).repeat(size, axis=1)[:, : batch.length]
        partly = 1 - self.whole_blocks
        is_whole = shares >= partly
        t = schedule.training_time(np.where(is_whole, 1, shares / (partly or 1)))
        mask = masked_at(batch, draws, t) | (batch.corruptible & is_whole)
        predicts, following = next_tokens(batch)
        scored = Scored.of(
            where=np.hstack([mask, predicts]),
            weights=np.hstack([self.weight / t, np.ones_like(t)]),
            tokens=np.hstack([batch.x0, following]),
        )
        return TokenPrediction(replace(masked_inputs(batch, mask, t), sigma=None), scored)
