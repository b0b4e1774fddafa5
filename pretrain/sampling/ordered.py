"""Unmasking in an order that is known before the first call."""

from collections.abc import Iterator

import numpy as np

from pretrain.noise.masked import spread_stages
from pretrain.sampling.process import Call, Process, require


def spread(process: Process, *, steps: int, order: str = "halving") -> Iterator[Call]:
    """Each step reveals every T-th free position, so that no two neighbours are drawn together.

    This is dilated scheduling (arXiv 2506.19037).
    """
    require(order in ("halving", "rising"), "order", order, expected="halving or rising")
    stages = spread_stages(process.free, steps, halving=order == "halving")
    for stage in np.unique(stages[process.free]):
        yield Call(process.free & (stages == stage))


def leftmost_first(process: Process) -> Iterator[Call]:
    while process.open.any():
        yield Call(process.open & (process.open.cumsum(1) == 1))
