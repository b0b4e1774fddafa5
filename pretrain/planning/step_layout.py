"""The ZeRO stage and the micro-batch of a run: the lowest stage, then the largest micro-batch.

Neither changes what is learned. A lower stage sends less, and a larger micro-batch runs faster.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pretrain.planning.assumptions import Assumptions
from pretrain.planning.memory import estimate_memory
from pretrain.planning.plan import Plan
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile, batch_splits
from pretrain.recipe.schema import LoopSettings, Recipe

# Of a GPU's memory, for fragmentation and the communication library.
GPU_RESERVE = 0.1


class StepLayout(NamedTuple):
    """`deepspeed` is one of a file's variants, and `split` is for the deepest step."""

    deepspeed: DeepSpeedFile
    split: BatchSplit


# Whether a step with this many loops fits.
Fits = Callable[[StepLayout, int], bool]


def best_layout(
    recipe: Recipe, deepspeed: DeepSpeedFile, splits: Sequence[BatchSplit], fits: Fits
) -> StepLayout:
    """Return the fastest that fits. Each stage's micro-batches are searched by bisection."""
    variants = deepspeed.variants(recipe)
    loops = recipe.loop.deepest
    if len(variants) > 1 or len(splits) > 1:
        for variant in variants:
            layouts = [StepLayout(variant, split) for split in splits]
            if fitting := bisect_left(layouts, True, key=lambda layout: not fits(layout, loops)):
                return layouts[fitting - 1]
    # The search leaves a margin, so where nothing passes it, the leanest may still run.
    return StepLayout(variants[-1], splits[0])


def micro_batch_by_loops(
    layout: StepLayout, splits: Sequence[BatchSplit], fits: Fits, loop: LoopSettings
) -> list[int]:
    """Return the rows for S = 1, 2..., or nothing if one micro-batch serves every step.

    A step with fewer loops keeps fewer activations, and so takes more rows.
    """
    if loop.counts == "fixed" and not loop.begins_late:
        return []
    rows = [layout.split.micro] * loop.deepest
    depths = range(1, loop.deepest)
    for split in splits[splits.index(layout.split) + 1 :]:
        # Each size is compiled anew, which is not worth it for a few more rows.
        if split.micro < 2 * rows[0]:
            continue
        larger = layout._replace(split=split)
        depths = depths[: bisect_left(depths, True, key=lambda loops: not fits(larger, loops))]
        rows[: len(depths)] = [split.micro] * len(depths)
    return rows if rows[0] > layout.split.micro else []


def usable_memory(device_type: str, gpu_bytes: float = Assumptions.gpu_bytes) -> float:
    if device_type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return gpu_bytes * (1 - GPU_RESERVE)


def fits_by_estimate(plan: Plan, device_type: str, room: float) -> Fits:
    def fits(layout: StepLayout, loops: int) -> bool:
        parts = estimate_memory(plan, layout.deepspeed, layout.split, device_type, loops)
        return sum(parts.values()) < room

    return fits


def expected_layout(
    plan: Plan, deepspeed: DeepSpeedFile, ranks: int, device_type: str, room: float
) -> StepLayout:
    """Predict what a run will choose, for planning without its devices."""
    splits = batch_splits(plan.recipe, ranks, device_type)
    return best_layout(plan.recipe, deepspeed, splits, fits_by_estimate(plan, device_type, room))
