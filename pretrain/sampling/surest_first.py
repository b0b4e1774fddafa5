"""Unmasking where the network is surest.

The choice reads f at temperature 1, and never a drawn token. Choosing by a drawn token's
probability would favour likely tokens, which is a hidden lower temperature.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from torch import Tensor

from pretrain.draws import Bools, Floats
from pretrain.sampling.process import Call, Process, require

# Given each row's doubts [B, L] in rising order, which of those places to commit.
Rule = Callable[[Floats], Bools]


def most_confident_first(process: Process) -> Iterator[Call]:
    """Each step reveals the `top_k` masked positions with the largest max_j f_j."""

    def rule(surprises: Floats) -> Bools:
        return np.broadcast_to(np.arange(process.length) < process.settings.top_k, surprises.shape)

    return _calls(process, process.least_surprise, rule, window=0)


def above_threshold(process: Process, *, threshold: float = 0.9, window: int = 0) -> Iterator[Call]:
    """Each step reveals every position whose max_j f_j reaches the threshold (Fast-dLLM)."""
    require(0 < threshold <= 1, "threshold", threshold, expected="above 0 and at most 1")

    def rule(surprises: Floats) -> Bools:
        return surprises <= -np.log(threshold)

    return _calls(process, process.least_surprise, rule, window)


def within_entropy(process: Process, *, gamma: float = 0.1, window: int = 0) -> Iterator[Call]:
    """A position is revealed if the surer ones have at most gamma nats of entropy in all.

    That sum bounds the error of drawing them independently (arXiv 2505.24857).
    """
    require(gamma >= 0, "gamma", gamma, expected="at least 0")

    def rule(entropies: Floats) -> Bools:
        before = np.pad(entropies.cumsum(1)[:, :-1], [(0, 0), (1, 0)])
        return before <= gamma

    return _calls(process, process.entropy, rule, window)


def _calls(
    process: Process, doubt_of: Callable[[Tensor], Floats], rule: Rule, window: int
) -> Iterator[Call]:
    """Every call reveals at least the surest position of each unfinished row."""
    require(window >= 0, "window", window, expected="a number of positions, or 0 for the row")
    windows = (process.free.cumsum(1) - 1) // min(window or process.length, process.length)

    def choose(states: Tensor, *, where: Bools) -> Bools:
        doubts = np.full(where.shape, np.inf)
        doubts[where] = doubt_of(states)
        order = np.argsort(doubts, axis=1, kind="stable")
        passes = rule(np.take_along_axis(doubts, order, axis=1))
        chosen = np.zeros_like(where)
        np.put_along_axis(chosen, order, passes | (np.arange(process.length) == 0), axis=1)
        return where & chosen

    while process.open.any():
        first_open = np.where(process.open, windows, process.length).min(1, keepdims=True)
        where = process.open & (windows == first_open)
        yield Call(where, choose=partial(choose, where=where))
