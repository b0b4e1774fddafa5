"""MDLM: loss = sum over masked i of -log f(x_t)_i[x0_i] / t."""

from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pretrain.batches import Batch
from pretrain.draws import Bools, Draws, Floats
from pretrain.noise import masked, schedule
from pretrain.objectives.interface import (
    Example,
    Inputs,
    Moment,
    Objective,
    Scored,
    TokenPrediction,
)
from pretrain.objectives.training_times import TrainingTimes, random_times
from pretrain.settings import Fraction, Rate


def masked_inputs(batch: Batch, mask: Bools, t: Floats) -> Inputs:
    xt = np.where(mask, batch.tokenizer.mask, batch.x0)
    return Inputs.of(xt, batch.attended, schedule.sigma(t))


def masked_at(batch: Batch, draws: Draws, t: Floats) -> Bools:
    return masked.corrupt(batch.corruptible, t, u=draws.per_position("noise", batch.length))


def masked_at_random_times(batch: Batch, draws: Draws) -> tuple[Bools, Floats]:
    """The times are those of `objective.times` in a training step, and otherwise uniform."""
    t = random_times(draws)
    return masked_at(batch, draws, t), t


def masked_as_spread(batch: Batch, draws: Draws, t: Floats, steps: int) -> tuple[Bools, Floats]:
    """The state of the sampler `spread` that is nearest to the time t, and that state's time."""
    shift = (steps * draws.per_row("shift")).astype(np.int64)[:, None]
    stages = masked.spread_stages(batch.corruptible, steps, halving=True, shift=shift)
    done = np.minimum(np.rint((1 - t) * steps), steps - 1)
    return batch.corruptible & (stages >= done[:, None]), 1 - done / steps


def nelbo(batch: Batch, mask: Bools, t: Floats) -> TokenPrediction:
    return TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0))


def exact_count(
    batch: Batch, draws: Draws, *, share: Floats, row_weights: Floats
) -> TokenPrediction:
    """Mask exactly k of a row's n tokens, and weigh the mean loss over those k.

    A uniform `share` gives k ~ U{1..n}.
    """
    k = 1 + (share * batch.corruptible.sum(1)).astype(np.int64)
    u = draws.per_position("noise", batch.length)
    mask, t = masked.corrupt_exactly(batch.corruptible, k, u)
    scored = Scored.of(mask, row_weights / k, batch.x0)
    return TokenPrediction(masked_inputs(batch, mask, t), scored)


class MaskedLikelihood(Objective):
    """What all methods with masking noise share: their likelihood bound."""

    noise = "masked"

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """Exact counts estimate the same bound as weights of 1 / t, with less variance.

        With 1 / t, most of the variance is in how many tokens a small t happens to mask.
        """
        tokens = batch.corruptible.sum(1).astype(float)
        return exact_count(batch, draws, share=draws.stratified("time"), row_weights=tokens)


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
        return self

    @property
    def has_schedule(self) -> bool:
        return self.spread_rows > 0 and self.spread_from > 0

    def denominator(self, tokens: int, whole: Callable[[], Batch], draws: Draws) -> int:
        return draws.batch_size if self.masking == "exact_count" else tokens

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        if self.masking == "exact_count":
            share = self.time_quantile(draws.stratified("time"))
            return exact_count(batch, draws, share=share, row_weights=np.ones(len(batch.x0)))
        t = self.draw_times(draws)
        mask = masked_at(batch, draws, t)
        if self.spread_rows and moment.progress >= self.spread_from:
            is_spread = draws.per_row("spread") < self.spread_rows
            spread_mask, spread_t = masked_as_spread(batch, draws, t, self.spread_steps)
            mask = np.where(is_spread[:, None], spread_mask, mask)
            t = np.where(is_spread, spread_t, t)
        return nelbo(batch, mask, t)


OBJECTIVE = MaskedDiffusion
