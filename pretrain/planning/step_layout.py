"""The ZeRO stage and the micro-batch of a run: the lowest stage, then the largest micro-batch.

Neither changes what is learned. A lower stage sends less, and a larger micro-batch runs faster.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from pretrain.planning.assumptions import Assumptions
from pretrain.planning.memory import estimate_memory
from pretrain.planning.plan import Plan
from pretrain.recipe.deepspeed_config import (
    USUAL_MICRO_TOKENS,
    BatchSplit,
    DeepSpeedFile,
    split_batch,
)
from pretrain.recipe.schema import LoopSettings, Recipe

# Of a GPU's memory, for fragmentation and the communication library.
GPU_RESERVE = 0.1


class StepLayout(NamedTuple):
    """`deepspeed` is one of a file's variants, and `split` is for the deepest step."""

    deepspeed: DeepSpeedFile
    split: BatchSplit


# Whether a step with this many loops fits.
Fits = Callable[[StepLayout, int], bool]


def splits_to_try(
    recipe: Recipe, ranks: int, device_type: str, cpu_tokens: int = USUAL_MICRO_TOKENS
) -> list[BatchSplit]:
    """The recipe's own split if it fixes one, and otherwise each possible one, smallest first."""
    batch = recipe.batch
    own = split_batch(recipe, ranks)
    if batch.micro or batch.accumulation:
        return [own]
    rows = batch.size // ranks
    tokens = batch.micro_tokens
    if tokens is None and device_type == "cpu":
        tokens = cpu_tokens
    most = rows if tokens is None else max(1, tokens // recipe.model.length)
    return [
        BatchSplit(ranks=ranks, accumulation=rows // micro, micro=micro)
        for micro in range(1, min(rows, most) + 1)
        if rows % micro == 0
    ]


def layouts_to_try(
    recipe: Recipe, deepspeed: DeepSpeedFile, splits: Sequence[BatchSplit]
) -> list[StepLayout]:
    """The fastest first, and the leanest last."""
    return [
        StepLayout(variant, split)
        for variant in deepspeed.variants(recipe)
        for split in reversed(splits)
    ]


def best_layout(layouts: Sequence[StepLayout], fits: Fits, loops: int) -> StepLayout | None:
    """The first that fits, or None. Each stage's micro-batches are searched by bisection."""
    for _, alike in groupby(layouts, key=lambda layout: layout.deepspeed):
        smallest_first = list(alike)[::-1]
        fitting = bisect_left(smallest_first, True, key=lambda layout: not fits(layout, loops))
        if fitting:
            return smallest_first[fitting - 1]
    return None


def micro_batch_by_loops(
    layout: StepLayout, splits: Sequence[BatchSplit], fits: Fits, loop: LoopSettings
) -> list[int]:
    """For S = 1, 2... A step with fewer loops keeps fewer activations, and so takes more rows.

    Empty if one micro-batch serves every step.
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
    """What a run will probably choose, for planning without its devices."""
    recipe = plan.recipe
    layouts = layouts_to_try(recipe, deepspeed, splits_to_try(recipe, ranks, device_type))
    fits = fits_by_estimate(plan, device_type, room)
    return best_layout(layouts, fits, recipe.loop.deepest) or layouts[-1]
