"""Means with standard errors, over independent rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Mean(NamedTuple):
    """One row gives no error."""

    value: float
    stderr: float | None


def mean(sums: ArrayLike, counts: ArrayLike = 1) -> Mean:
    """sum(sums) / sum(counts), with the error of a ratio for rows of unequal length."""
    totals, weights = np.broadcast_arrays(np.asarray(sums, float), np.asarray(counts, float))
    value = totals.sum() / weights.sum()
    rows = len(totals)
    if rows < 2:
        return Mean(float(value), None)
    residuals = totals - value * weights
    spread = np.sqrt((residuals**2).sum() * rows / (rows - 1))
    return Mean(float(value), float(spread / weights.sum()))


def named(name: str, estimate: Mean) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_stderr": estimate.stderr}


def exponential(estimate: Mean) -> Mean:
    """A perplexity from a mean NLL."""
    value = float(np.exp(estimate.value))
    return Mean(value, None if estimate.stderr is None else value * estimate.stderr)
