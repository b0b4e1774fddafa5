"""The samplers for masking noise. Each yields the network calls that fill a row or a block."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from pretrain.draws import Bools, Floats, Ints
from pretrain.sampling.process import FINAL_TIME, Call, Process, require


def random_order(process: Process, *, steps: int) -> Iterator[Call]:
    """The ancestral sampler. From t to s, a masked position stays masked with probability s / t.

    So its reveal time is uniform, and can be drawn at the start. Only the positions revealed in a
    step are projected, and a row that reveals nothing in a step needs no network call.
    """
    times = process.times(steps)
    if process.settings.precision == "float32":
        yield from _joint_float32(process, times)
        return
    reveal_time = times[0] * process.draws.per_position("reveal", process.length)
    # The last step goes on to t = 0, so that T steps take at most T calls.
    reveal_step = np.searchsorted(-times[:-1], -reveal_time) - 1
    for step in np.unique(reveal_step[process.free]):
        yield Call(process.free & (reveal_step == step), times[step])


def _joint_float32(process: Process, times: Floats) -> Iterator[Call]:
    """Sample as the references do, with one float32 draw over the tokens and the mask together."""
    mask_id = process.head.mask_id

    def draw(states: Tensor, *, masked: Bools, step: int, t: float, s: float) -> Tensor:
        def weights(part: slice) -> Tensor:
            joint = process.distribution(states[part]).float() * (t - s)
            joint[:, mask_id] = s
            return joint

        return process.draw_in_float32(masked, weights, step)

    for step, (t, s) in enumerate(pairwise(times)):
        masked = process.free & (process.x == mask_id)
        if masked.any():
            yield Call(masked, t, draw=partial(draw, masked=masked, step=step, t=t, s=s))
    left = process.free & (process.x == mask_id)
    if left.any():
        yield Call(left, FINAL_TIME, draw=process.likeliest)


def spread_stages(free: Bools, steps: int, *, halving: bool, shift: Ints | int = 0) -> Ints:
    """Return the step that reveals each free position, if a step takes every T-th of them.

    The steps take the offsets 0, 1, 2, ... With `halving`, each takes the middle of a widest gap
    that is left, as in 0, 4, 2, 6, 1, 5, 3, 7. `shift` [B, 1] moves each row's pattern.
    """
    steps = min(steps, free.shape[1])
    offsets = np.arange(steps)
    if halving:
        # Reversing the bits of 0, 1, 2, ... gives the shares 0, 1/2, 1/4, 3/4, ...
        bits = np.arange(int(steps).bit_length())
        counter = np.arange(2 ** len(bits))
        shares = ((counter[:, None] >> bits) & 1) @ 0.5 ** (bits + 1)
        _, first_seen = np.unique((shares * steps).astype(np.int64), return_index=True)
        offsets = np.argsort(first_seen)
    stage_of_offset = np.argsort(offsets)
    return stage_of_offset[(free.cumsum(1) - 1 + shift) % steps]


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


def remask(process: Process, *, steps: int, eta: float = 0.05) -> Iterator[Call]:
    """ReMDM (arXiv 2503.00307): a written token may be masked again, and redrawn later.

    With alpha = 1 - t, a step from t to s masks a visible token with probability
    sigma = min(eta, (1 - alpha_s) / alpha_t). It fills a masked position with probability
    (alpha_s - (1 - sigma) alpha_t) / (1 - alpha_t), which keeps the share of masks at s.
    """
    require(0 <= eta <= 1, "eta", eta, expected="between 0 and 1")
    for step, (alpha_t, alpha_s) in enumerate(pairwise(np.linspace(0, 1, steps + 1))):
        sigma = min(eta, (1 - alpha_s) / alpha_t) if step else 0
        filling = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
        u = replace(process.draws, step=step).per_position("remask", process.length)
        masked_again = process.free & ~process.open & (u < sigma)
        yield Call(process.open & (u < filling), t=(1 - alpha_t) * process.settings.start)
        process.mask(masked_again)


# Given each row's doubts [B, L] in rising order, which of those places to commit.
Rule = Callable[[Floats], Bools]


def most_confident_first(process: Process) -> Iterator[Call]:
    """Each step reveals the `top_k` masked positions with the largest max_j f_j."""

    def rule(surprises: Floats) -> Bools:
        return np.broadcast_to(np.arange(process.length) < process.settings.top_k, surprises.shape)

    return _surest_first(process, process.least_surprise, rule, window=0)


def above_threshold(process: Process, *, threshold: float = 0.9, window: int = 0) -> Iterator[Call]:
    """Each step reveals every position whose max_j f_j reaches the threshold (Fast-dLLM)."""
    require(0 < threshold <= 1, "threshold", threshold, expected="above 0 and at most 1")

    def rule(surprises: Floats) -> Bools:
        return surprises <= -np.log(threshold)

    return _surest_first(process, process.least_surprise, rule, window)


def within_entropy(process: Process, *, gamma: float = 0.1, window: int = 0) -> Iterator[Call]:
    """A position is revealed if the surer ones have at most gamma nats of entropy in all.

    That sum bounds the error of drawing them independently (arXiv 2505.24857).
    """
    require(gamma >= 0, "gamma", gamma, expected="at least 0")

    def rule(entropies: Floats) -> Bools:
        before = np.pad(entropies.cumsum(1)[:, :-1], [(0, 0), (1, 0)])
        return before <= gamma

    return _surest_first(process, process.entropy, rule, window)


def _surest_first(
    process: Process, doubt_of: Callable[[Tensor], Floats], rule: Rule, window: int
) -> Iterator[Call]:
    """Every call reveals at least the surest position of each unfinished row.

    The choice reads f at temperature 1. Choosing by a drawn token's probability would favour likely
    tokens, which is a hidden lower temperature.
    """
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
