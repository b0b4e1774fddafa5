"""Times contenders side by side: each in a process of its own, taking turns.

Separate processes give each its own peak memory. Turns let a busy spell of the machine fall on
all of them. All get the same allocator setting.
"""

import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from typing import NamedTuple

import torch

from pretrain.device import (
    default_device,
    device_name,
    keep_freed_memory,
    peak_memory_bytes,
    seconds_of,
)

# Sets a contender up, and returns the work to time.
Contender = Callable[[], Callable[[], object]]

_work: Callable[[], object]


class Result(NamedTuple):
    """`value` is what the work returned."""

    seconds: float
    peak_bytes: int
    value: object


def _set_up(contender: Contender, warm_up: bool) -> None:
    global _work
    keep_freed_memory()
    _work = contender()
    if warm_up:
        _work()


def _turn() -> Result:
    device = default_device()
    values = []
    seconds = seconds_of(lambda: values.append(_work()), device)
    return Result(seconds, peak_memory_bytes(device), values[0])


def race(
    contenders: Mapping[str, Contender], turns: int, *, warm_up: bool = True
) -> dict[str, Result]:
    """Print each contender's result beside that of the one named "ours", and return them all."""
    print(f"{device_name(default_device())}, torch {torch.__version__}, median of {turns} turns")
    with ExitStack() as stack:
        pools = {}
        for name in contenders:
            pool = ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn"))
            pools[name] = stack.enter_context(pool)
        for name, pool in pools.items():
            pool.submit(_set_up, contenders[name], warm_up).result()
        results: dict[str, list[Result]] = {name: [] for name in contenders}
        for _ in range(turns):
            for name, pool in pools.items():
                results[name].append(pool.submit(_turn).result())
    medians = {name: _median(own) for name, own in results.items()}
    ours = medians["ours"]
    for name, result in medians.items():
        print(
            f"{name:20} {result.seconds:8.3f} s {result.peak_bytes / 1e9:6.2f} GB  ours is "
            f"{result.seconds / ours.seconds:.2f} times as fast, in "
            f"{ours.peak_bytes / result.peak_bytes:.0%} of the memory"
        )
    return medians


def _median(turns: list[Result]) -> Result:
    seconds = statistics.median(turn.seconds for turn in turns)
    return turns[-1]._replace(seconds=seconds)
