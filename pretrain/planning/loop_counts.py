"""The loop count S of each step, the same on every rank."""

import numpy as np

from pretrain.draws import Ints, uniform
from pretrain.flops import Accountant, Passes
from pretrain.recipe.schema import LoopSettings

LOGNORMAL_SPREAD = 0.5


def loop_counts(loop: LoopSettings, accountant: Accountant, seed: int, steps: Ints) -> Ints:
    """As they are once the loops have begun."""
    if loop.counts == "fixed" or loop.max == 1:
        return np.full(len(steps), loop.max)
    u = uniform(seed, "loops", steps)
    if loop.counts == "uniform":
        return 1 + (u * loop.max).astype(np.int64)
    if loop.counts == "flop_proportional":
        # Each S then gets the same share of the FLOPs.
        costs = [accountant.charged(Passes(1), loops=count) for count in range(1, loop.max + 1)]
        odds = np.cumsum(1 / np.array(costs, dtype=np.float64))
        return 1 + np.searchsorted(odds[:-1] / odds[-1], u, side="right")
    # S = 1 + Poisson(rate), with a log-normal rate that gives S the uniform draw's mean.
    # The normal draw is by Box and Muller.
    radius = np.sqrt(-2 * np.log(uniform(seed, "loop radius", steps)))
    normal = radius * np.cos(2 * np.pi * uniform(seed, "loop angle", steps))
    rate = (loop.max - 1) / 2 * np.exp(LOGNORMAL_SPREAD * normal - LOGNORMAL_SPREAD**2 / 2)
    # This takes a second to import, and few runs need it.
    from scipy.stats import poisson

    return np.minimum(1 + poisson.ppf(u, rate), loop.deepest).astype(np.int64)
