"""Means with standard errors, over independent rows or over groups of rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Mean(NamedTuple):
    """An estimate with its standard error, which a single row does not give."""

    value: float
    stderr: float | None


def mean(sums: ArrayLike, counts: ArrayLike = 1) -> Mean:
    """Return sum(sums) / sum(counts), with the error of a ratio for rows of unequal length."""
    totals, weights = np.broadcast_arrays(np.asarray(sums, float), np.asarray(counts, float))
    value = totals.sum() / weights.sum()
    rows = len(totals)
    if rows < 2:
        return Mean(float(value), None)
    residuals = totals - value * weights
    spread = np.sqrt((residuals**2).sum() * rows / (rows - 1))
    return Mean(float(value), float(spread / weights.sum()))


class Noise(NamedTuple):
    """The variance of an estimate, and the degrees of freedom that it is known with."""

    variance: float
    freedom: float


def noise_over_groups(sums: ArrayLike, counts: ArrayLike) -> Noise | None:
    """Return the jackknife's variance of sum(sums) / sum(counts). One group gives none.

    Groups of unequal size say less than as many equal ones, so Kish's effective number counts.
    """
    totals = np.asarray(sums, float)
    weights = np.asarray(counts, float)
    groups = np.count_nonzero(weights)
    if groups < 2:
        return None
    value = totals.sum() / weights.sum()
    without_each = (totals.sum() - totals) / (weights.sum() - weights)
    variance = ((without_each - value) ** 2).sum() * (groups - 1) / groups
    effective = weights.sum() ** 2 / (weights**2).sum()
    return Noise(float(variance), freedom=max(float(effective) - 1, 1))


def mean_over_groups(sums: ArrayLike, counts: ArrayLike, groups: ArrayLike) -> Mean:
    """Do as `mean` does, for rows that are independent only of those in other `groups`."""
    totals = np.bincount(groups, weights=sums)
    weights = np.bincount(groups, weights=counts)
    noise = noise_over_groups(totals, weights)
    error = None if noise is None else float(np.sqrt(noise.variance))
    return Mean(float(totals.sum() / weights.sum()), error)


def named(name: str, estimate: Mean) -> dict[str, float | None]:
    return {name: estimate.value, f"{name}_stderr": estimate.stderr}


def exponential(estimate: Mean) -> Mean:
    """Turn a mean NLL into a perplexity."""
    value = float(np.exp(estimate.value))
    return Mean(value, None if estimate.stderr is None else value * estimate.stderr)
