"""Masking noise: a token survives to time t with probability alpha_t = 1 - (1 - eps) t.

Times are [B] or [B, L]; positions and the uniform draws u are [B, L].
"""

import numpy as np

from pretrain.draws import Bools, Floats, Ints
from pretrain.noise.schedule import EPSILON, at_positions


def corrupt(corruptible: Bools, t: Floats, u: Floats) -> Bools:
    """Return the positions that are masked in x_t ~ q(. | x_0)."""
    return corruptible & (u < at_positions((1 - EPSILON) * t, u))


def bridge(masked_at_t: Bools, t: Floats, s: Floats, u: Floats) -> Bools:
    """Return the mask of x_s ~ q(. | x_t, x_0). A position stays masked with probability s / t."""
    return masked_at_t & (u < at_positions(s / t, u))


def corrupt_exactly(corruptible: Bools, k: Ints, u: Floats) -> tuple[Bools, Floats]:
    """Mask k of each row's n corruptible positions, and return a time that fits.

    The k-th smallest u is Beta(k, n - k + 1), which is the law of the masking rate given k once
    the bound's 1 / t is absorbed.
    """
    u = np.where(corruptible, u, np.inf)
    kth_smallest = np.take_along_axis(np.sort(u, axis=1), k[:, None] - 1, axis=1)
    rate = np.minimum(kth_smallest, 1.0)
    t = np.minimum(rate[:, 0] / (1 - EPSILON), 1.0)
    return u <= rate, t
