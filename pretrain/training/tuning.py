"""The choices that a run makes for its devices, and keeps when it resumes on the same ones.

They change rounding and dropout, so choosing anew would break a bit-identical resumption.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pretrain.batches import RowSource
from pretrain.device import device_name
from pretrain.formats.checkpoint import Choices
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import StepLayout, leanest_layout, splits_to_try
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved
from pretrain.training.attention import attention_backend, choose_attention
from pretrain.training.capacity import search_layout
from pretrain.training.learner import precision_on
from pretrain.training.ranks import Ranks


class Tuning(NamedTuple):
    """`recipe` is the one to store: with it, the same search would come out the same."""

    layout: StepLayout
    choices: Choices
    recipe: Recipe


def tune(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks, earlier: Choices | None
) -> Tuning:
    """All ranks call this. What the user has fixed is never searched."""
    conditions = _conditions(plan, deepspeed, ranks)
    if earlier is not None and earlier.conditions == conditions:
        split = BatchSplit(
            ranks=ranks.world,
            accumulation=plan.recipe.batch.size // (ranks.world * earlier.micro_batch),
            micro=earlier.micro_batch,
        )
        return Tuning(
            StepLayout(deepspeed.at_stage(earlier.zero_stage), split), earlier, plan.recipe
        )

    dtype = getattr(torch, precision_on(ranks.device, deepspeed))
    attention = choose_attention(plan, dtype, ranks)
    splits = splits_to_try(plan.recipe, ranks.world, ranks.device.type)
    layout = leanest_layout(deepspeed, splits)
    if len(splits) > 1 or len(deepspeed.stages) > 1:
        # The search leaves a margin, so where nothing passes it, the leanest may still run.
        with attention_backend(attention):
            layout = search_layout(plan, deepspeed, splits, rows, ranks) or layout
    choices = Choices(
        conditions=conditions,
        zero_stage=layout.deepspeed.stage,
        micro_batch=layout.split.micro,
        attention=attention,
    )
    return Tuning(layout, choices, plan.recipe)


def tune_as_released(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks, folder: RunFolder
) -> Tuning:
    """For a checkpoint without choices. Its run's recipe.toml tells the micro-batch."""
    recipe = plan.recipe
    tokens = recipe.batch.micro_tokens or read_resolved(folder.recipe_file).batch.micro_tokens
    batch = recipe.batch.model_copy(update={"micro_tokens": tokens})
    capped = replace(plan, recipe=recipe.model_copy(update={"batch": batch}))
    tuning = tune(capped, deepspeed, rows, ranks, earlier=None)
    # The next resumption has no such limit, and must still find these choices valid.
    conditions = _conditions(plan, deepspeed, ranks)
    return tuning._replace(choices=tuning.choices.model_copy(update={"conditions": conditions}))


def _conditions(plan: Plan, deepspeed: DeepSpeedFile, ranks: Ranks) -> dict[str, Any]:
    """Each of these changes what fits, or what is fastest."""
    recipe = plan.recipe
    device = ranks.device
    names = ranks.each(lambda: device_name(device) if device.type == "cuda" else "cpu")
    return {
        "ranks": ranks.world,
        "devices": sorted(set(names)),
        "precision": precision_on(device, deepspeed),
        "stages": list(deepspeed.stages),
        "batch": recipe.batch.model_dump(),
        "attention": recipe.engine.attention,
        "activation_checkpointing": recipe.engine.activation_checkpointing,
        "deterministic": recipe.deterministic,
    }
