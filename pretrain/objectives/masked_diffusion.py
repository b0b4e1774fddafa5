"""MDLM: loss = sum over masked i of -log f(x_t)_i[x0_i] / t.

This file also has the likelihood bound that all masked methods share, with or without blocks.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from pretrain.data.batches import Batch
from pretrain.draws import Bools, Draws, Floats, Ints
from pretrain.formats.settings import Count, Fraction, Rate
from pretrain.network.config import FULL, Pattern
from pretrain.network.inputs import Inputs
from pretrain.noise import masked, schedule
from pretrain.objectives.interface import (
    Example,
    Moment,
    Objective,
    Scored,
    TokenPrediction,
    TrainingTimes,
    random_times,
)
from pretrain.sampling.masked import spread_stages

# Multiples of it are as evenly spread around a circle as any can be.
_GOLDEN_TURN = (5**0.5 - 1) / 2


class Counted(NamedTuple):
    """The mask [B, L], and at each position its block's t, k and n. t may be by row."""

    mask: Bools
    t: Floats
    k: Ints
    n: Ints


def masked_inputs(batch: Batch, mask: Bools, t: Floats) -> Inputs:
    xt = np.where(mask, batch.tokenizer.mask, batch.x0)
    return Inputs.of(xt, batch.attended, schedule.sigma(t), clean=batch.x0)


def masked_at(batch: Batch, draws: Draws, t: Floats) -> Bools:
    return masked.corrupt(batch.corruptible, t, u=draws.per_position("noise", batch.length))


def masked_at_random_times(batch: Batch, draws: Draws) -> tuple[Bools, Floats]:
    """Return a mask and its times, which follow `objective.times` only in a training step."""
    t = random_times(draws)
    return masked_at(batch, draws, t), t


def nelbo(batch: Batch, mask: Bools, t: Floats) -> TokenPrediction:
    return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0))


def block_shares(draws: Draws, length: int, block_length: int) -> Floats:
    """Draw uniforms [B, blocks] that are spread evenly over the rows and over a row's blocks."""
    blocks = np.arange(-(-length // block_length))
    return (draws.stratified("time")[:, None] + _GOLDEN_TURN * blocks) % 1


def exact_count(batch: Batch, draws: Draws, *, shares: Floats, size: int) -> Counted:
    """Mask exactly k of the n tokens of each block of this size. A uniform share gives U{1..n}."""
    rows, blocks = shares.shape

    def by_block(array: NDArray[Any]) -> NDArray[Any]:
        return np.pad(array, [(0, 0), (0, blocks * size - batch.length)]).reshape(-1, size)

    def by_position(array: NDArray[Any]) -> NDArray[Any]:
        spread = np.broadcast_to(array.reshape(rows, blocks, -1), (rows, blocks, size))
        return spread.reshape(rows, -1)[:, : batch.length].copy()

    corruptible = by_block(batch.corruptible)
    n = corruptible.sum(1)
    k = 1 + (shares.ravel() * n).astype(np.int64)
    u = by_block(draws.per_position("noise", batch.length))
    mask, t = masked.corrupt_exactly(corruptible, k, u)
    times = t if blocks == 1 else by_position(t)
    return Counted(by_position(mask), t=times, k=by_position(k), n=by_position(n))


class MaskedLikelihood(Objective):
    """What all methods with masking noise share: their likelihood bound."""

    noise = "masked"

    # Unset, every token sees the whole row.
    block_length: Count | None = None

    @property
    def pattern(self) -> Pattern:
        return FULL if self.block_length is None else Pattern("blocks", self.block_length)

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """Exact counts estimate the same bound as weights of 1 / t, with less variance.

        With 1 / t, most of the variance is in how many tokens a small t happens to mask.
        """
        batch = self.in_blocks(batch)
        # A row without blocks is one.
        size = self.pattern.block_length if self.pattern.kind == "blocks" else batch.length
        size = min(size, batch.length)
        shares = block_shares(draws, batch.length, size)
        mask, t, k, n = exact_count(batch, draws, shares=shares, size=size)
        return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, n / k, batch.x0))


class MaskedObjective(TrainingTimes, MaskedLikelihood):
    """The base of every masked method but a distillation, which has times of its own."""


class MaskedDiffusion(MaskedObjective):
    # "exact_count" is TinyGSM's loss, in which every row weighs the same whatever its length.
    masking: Literal["independent", "exact_count"] = "independent"
    # From the share `spread_from` of the run, this share of the rows are masked as the sampler
    # `spread` leaves them on its way through `spread_steps` steps.
    spread_rows: Fraction = 0.0
    spread_from: Rate = 0.0
    spread_steps: Annotated[int, Field(ge=2, le=1024)] = 4

    @model_validator(mode="after")
    def _one_masking(self) -> Self:
        if self.spread_rows and self.masking != "independent":
            raise ValueError('objective.spread_rows needs objective.masking = "independent"')
        if self.block_length and (self.spread_rows or self.masking != "independent"):
            raise ValueError(
                "objective.block_length goes with neither objective.spread_rows nor "
                'objective.masking = "exact_count", which mask whole rows'
            )
        return self

    @property
    def has_schedule(self) -> bool:
        return self.spread_rows > 0 and self.spread_from > 0

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        return draws.batch_size if self.masking == "exact_count" else tokens

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        assert self.block_length is None, "`objective_class` gives BlockDiffusion for blocks"
        if self.masking == "exact_count":
            return self._exact_count_example(batch, draws)
        t = self.draw_times(draws)
        mask = masked_at(batch, draws, t)
        if self.spread_rows and moment.progress >= self.spread_from:
            mask, t = self._with_spread_rows(batch, draws, mask, t)
        return nelbo(batch, mask, t)

    def _exact_count_example(self, batch: Batch, draws: Draws) -> Example:
        shares = self.time_quantile(draws.stratified("time"))[:, None]
        mask, t, k, _ = exact_count(batch, draws, shares=shares, size=batch.length)
        return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, 1 / k, batch.x0))

    def _with_spread_rows(
        self, batch: Batch, draws: Draws, mask: Bools, t: Floats
    ) -> tuple[Bools, Floats]:
        """Give some rows the mask and time of the sampler `spread`'s state that is nearest to t."""
        steps = self.spread_steps
        shift = (steps * draws.per_row("shift")).astype(np.int64)[:, None]
        stages = spread_stages(batch.corruptible, steps, halving=True, shift=shift)
        done = np.minimum(np.rint((1 - t) * steps), steps - 1)
        spread_mask = batch.corruptible & (stages >= done[:, None])
        chosen = draws.per_row("spread") < self.spread_rows
        return np.where(chosen[:, None], spread_mask, mask), np.where(chosen, 1 - done / steps, t)
