"""The choices that a run makes for its devices, and keeps when it resumes on the same ones.

They change rounding and dropout, so choosing anew would break a bit-identical resumption.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pretrain.batches import RowSource
from pretrain.device import device_name
from pretrain.formats.checkpoint import Choices
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import (
    StepLayout,
    best_layout,
    layouts_to_try,
    micro_batch_by_loops,
    splits_to_try,
)
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.recipe.schema import Recipe
from pretrain.training.step.learner import precision_on
from pretrain.training.tuning.attention import choose_attention
from pretrain.training.tuning.capacity import fits_on_all


class Tuning(NamedTuple):
    layout: StepLayout
    choices: Choices


def tune(
    plan: Plan,
    deepspeed: DeepSpeedFile,
    rows: RowSource,
    ranks: Ranks,
    earlier: Choices | None,
) -> Tuning:
    """Choose on all ranks together. What the user has fixed is never searched."""
    recipe = plan.recipe
    conditions = _conditions(plan, deepspeed, ranks)
    if earlier is not None and earlier.conditions == conditions:
        return Tuning(_layout_of(earlier, deepspeed, recipe, ranks), earlier)

    dtype = getattr(torch, precision_on(ranks.device, deepspeed))
    attention = choose_attention(plan, dtype, ranks)
    splits = splits_to_try(recipe, ranks.world, ranks.device.type)
    layouts = layouts_to_try(recipe, deepspeed, splits)
    layout = layouts[-1]
    by_loops = []
    if len(layouts) > 1:
        fits = fits_on_all(plan, rows, ranks, attention)
        # The search leaves a margin, so where nothing passes it, the leanest may still run.
        layout = best_layout(layouts, fits, recipe.loop.deepest) or layout
        by_loops = micro_batch_by_loops(layout, splits, fits, recipe.loop)
    choices = Choices(
        conditions=conditions,
        zero_stage=layout.deepspeed.stage,
        micro_batch=layout.split.micro,
        attention=attention,
        reduces_once=layout.deepspeed.reduces_once,
        micro_batch_by_loops=by_loops,
    )
    return Tuning(layout, choices)


def _layout_of(
    choices: Choices, deepspeed: DeepSpeedFile, recipe: Recipe, ranks: Ranks
) -> StepLayout:
    split = BatchSplit(
        ranks=ranks.world,
        accumulation=recipe.batch.size // (ranks.world * choices.micro_batch),
        micro=choices.micro_batch,
    )
    variant = deepspeed.at_stage(choices.zero_stage)
    return StepLayout(replace(variant, reduces_once=choices.reduces_once), split)


def _conditions(plan: Plan, deepspeed: DeepSpeedFile, ranks: Ranks) -> dict[str, Any]:
    """Each of these changes what fits, or what is fastest."""
    recipe = plan.recipe
    device = ranks.device
    names = ranks.each(lambda: device_name(device) if device.type == "cuda" else "cpu")
    conditions = {
        "ranks": ranks.world,
        "devices": sorted(set(names)),
        "precision": precision_on(device, deepspeed),
        "stages": list(deepspeed.stages),
        "batch": recipe.batch.model_dump(),
        "attention": recipe.engine.attention,
        "activation_checkpointing": recipe.engine.activation_checkpointing,
        "deterministic": recipe.deterministic,
    }
    if recipe.engine.reduce_once is not None:
        conditions["reduce_once"] = recipe.engine.reduce_once
    return conditions
