"""The gradient norm above which a step is a spike, and makes no update."""

import math
from collections.abc import Sequence

import numpy as np

# As in OLMo-core.
WINDOW = 128
DEVIATIONS = 6
_FEWEST_STEPS = 32
_MOST_IN_A_ROW = 4
# With a large batch the norm can be so steady that six deviations would be a harmless change.
_LEAST_RISE = 0.25

# The loop count and the gradient norm of some steps, oldest first.
Norms = Sequence[tuple[int, float]]


def spike_limit(recent: Norms, loops: int) -> float:
    """The norm varies with S, so each is measured against a power of S that fits them all."""
    if len(recent) < _FEWEST_STEPS:
        return math.inf
    counts, norms = np.array(recent).T
    centred = np.log(counts) - np.log(counts).mean()
    power = centred @ np.log(norms) / (centred @ centred) if np.ptp(counts) else 0.0
    at_these_loops = norms * (loops / counts) ** power
    usual = at_these_loops.mean()
    return float(usual + max(DEVIATIONS * at_these_loops.std(), _LEAST_RISE * usual))


def remembered(
    recent: Norms, loops: int, norm: float, limit: float, *, spikes_in_a_row: int
) -> list[tuple[int, float]]:
    """A spike counts as the limit, so it does not hide the next. A lasting rise starts anew."""
    if spikes_in_a_row >= _MOST_IN_A_ROW:
        return []
    return [*recent, (loops, min(norm, limit))][-WINDOW:] if norm > 0 else list(recent)
