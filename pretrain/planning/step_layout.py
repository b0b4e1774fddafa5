"""The ZeRO stage and the micro-batch of a run: the lowest stage, then the largest micro-batch.

Neither changes what is learned. A lower stage sends less, and a larger micro-batch runs faster.
"""

import os
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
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
from pretrain.recipe.schema import Recipe

# Of a GPU's memory, for fragmentation and the communication library.
GPU_RESERVE = 0.1


class StepLayout(NamedTuple):
    """`deepspeed` names one stage."""

    deepspeed: DeepSpeedFile
    split: BatchSplit


Fits = Callable[[StepLayout], bool]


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


def best_layout(
    deepspeed: DeepSpeedFile,
    splits: Sequence[BatchSplit],
    fits: Fits,
    agree: Callable[[Callable[[], int]], int] = lambda count: count(),
) -> StepLayout | None:
    """None if nothing fits. On several ranks, `agree` gives the least of their counts."""
    for stage in deepspeed.stages:
        layouts = [StepLayout(deepspeed.at_stage(stage), split) for split in splits]
        fitting = agree(partial(_count_fitting, layouts, fits))
        if fitting:
            return layouts[fitting - 1]
    return None


def _count_fitting(layouts: Sequence[StepLayout], fits: Fits) -> int:
    return bisect_left(layouts, True, key=lambda layout: not fits(layout))


def leanest_layout(deepspeed: DeepSpeedFile, splits: Sequence[BatchSplit]) -> StepLayout:
    return StepLayout(deepspeed.at_stage(deepspeed.stages[-1]), splits[0])


def usable_memory(device_type: str, gpu_bytes: float = Assumptions.gpu_bytes) -> float:
    if device_type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return gpu_bytes * (1 - GPU_RESERVE)


def fits_by_estimate(plan: Plan, device_type: str, room: float) -> Fits:
    def fits(layout: StepLayout) -> bool:
        parts = estimate_memory(plan, layout.deepspeed, layout.split, device_type)
        return sum(parts.values()) < room

    return fits


def expected_layout(
    plan: Plan, deepspeed: DeepSpeedFile, ranks: int, device_type: str, room: float
) -> StepLayout:
    """What a run will probably choose, for planning without its devices."""
    splits = splits_to_try(plan.recipe, ranks, device_type)
    best = best_layout(deepspeed, splits, fits_by_estimate(plan, device_type, room))
    return best or leanest_layout(deepspeed, splits)
