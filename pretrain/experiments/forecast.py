"""What a ladder says of a larger budget: a method's best size and rate, and the gap of two methods.

A law that misses its own largest budget, when that is held out, is taken to go on missing at that
rate, in either direction. Every interval beyond the ladder is widened so.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from data_pipeline.manifest import fingerprint
from pretrain.draws import Floats
from pretrain.experiments.loss_law import DRAWS, Best, Cost, Observation, can_fit, fit_law
from pretrain.experiments.scaling import Estimate

# A crossing is looked for up to this multiple of the target.
CROSSING_RANGE = 100


def estimate_of(draws: Floats) -> Estimate:
    return Estimate(*np.quantile(draws, [0.5, 0.025, 0.975]).tolist())


class HeldOut(NamedTuple):
    """The largest budget, as the law of the smaller ones predicts it.

    `reach` is the log of its ratio to the next. The errors are of the measured NLLs over that law.
    """

    flops: float
    reach: float
    mean_error: float
    largest_error: float
    log_size_error: float


class Forecast:
    """`larger` has the parameters and a token's FLOPs of some networks beyond the ladder."""

    def __init__(
        self, runs: Sequence[Observation], larger: Sequence[tuple[float, float]] = ()
    ) -> None:
        cost = Cost([*((run.parameters, run.flops / run.tokens) for run in runs), *larger])
        self._generator = np.random.default_rng(int(fingerprint([run.name for run in runs]), 16))
        self.law = fit_law(runs, cost, self._generator)
        self.largest = max(run.flops for run in runs)
        self.held_out = self._hold_out()
        self._size_luck, self.luck, self._run_luck = self._generator.normal(size=(3, DRAWS))

    def _hold_out(self) -> HeldOut | None:
        smaller = [cell for cell in self.law.cells if cell.flops < self.largest]
        if not can_fit(smaller):
            return None
        law = fit_law(smaller, self.law.cost, self._generator)
        cells = [cell for cell in self.law.cells if cell.flops == self.largest]
        predicted = np.array([law.loss(cell.parameters, cell.tokens) for cell in cells])
        errors = (np.array([cell.loss for cell in cells]) - np.median(predicted, axis=1)).tolist()
        with_it, without = (np.median(each.best(self.largest)[0]) for each in (self.law, law))
        return HeldOut(
            flops=self.largest,
            reach=math.log(self.largest / max(cell.flops for cell in smaller)),
            mean_error=float(np.mean(errors)),
            largest_error=max(errors, key=abs),
            log_size_error=math.log(with_it / without),
        )

    def _reaches(self, flops: float) -> float:
        """How many times further the budget lies beyond the ladder than the held-out one did."""
        return max(math.log(flops / self.largest), 0) / self.held_out.reach if self.held_out else 0

    def drift(self, flops: float) -> float:
        """What the law's NLL would miss there, at the held-out rate."""
        return self._reaches(flops) * self.held_out.mean_error if self.held_out else 0

    def best(self, flops: float) -> Best:
        best = self.law.best(flops)
        size_drift = self._reaches(flops) * self.held_out.log_size_error if self.held_out else 0
        parameters = best.parameters * np.exp((size_drift * self._size_luck).clip(-50, 50))
        loss = best.loss + self.drift(flops) * self.luck
        return Best(parameters, self.law.tokens_for(flops, parameters), loss.clip(min=0))

    def loss_of_run(self, *, parameters: float, tokens: float, flops: float) -> Floats:
        """With the scatter of single runs about the law."""
        loss = self.law.loss(parameters, tokens) * (1 + self.law.noise * self._run_luck)
        return (loss + self.drift(flops) * self.luck).clip(min=0)


@dataclass(frozen=True)
class Gap:
    """A method's best NLL minus the baseline's. `crossing` is the budget at which that is zero."""

    flops: list[float]
    gaps: list[Estimate]
    at_target: Estimate
    crossing: Estimate | None
    finding: str


def gap_between(method: Forecast, baseline: Forecast, target: float) -> Gap:
    def gaps_at(flops: float) -> Floats:
        # What both laws miss alike cancels.
        drift = method.drift(flops) - baseline.drift(flops)
        return method.law.best(flops).loss - baseline.law.best(flops).loss + drift * method.luck

    first = max(each.law.cells[0].flops for each in (method, baseline))
    budgets = np.geomspace(first, CROSSING_RANGE * max(target, method.largest), 40)
    gaps = np.array([gaps_at(flops) for flops in budgets])
    estimates = [estimate_of(draws) for draws in gaps]
    signs = [int(low > 0) - int(high < 0) for _, low, high in estimates]
    resolved = np.flatnonzero(signs)
    crossing = None
    if not len(resolved):
        finding = "the gap is not resolved at any budget"
    else:
        start = resolved[0]
        side = "behind" if signs[start] > 0 else "ahead"
        turned = [index for index in resolved if signs[index] != signs[start]]
        if turned:
            among = slice(start, turned[0] + 1)
            crossing = estimate_of(_zeros(np.log(budgets[among]), signs[start] * gaps[among]))
            finding = f"it is {side} at first, and the gap crosses zero"
        elif resolved[-1] == len(budgets) - 1:
            finding = f"it stays {side} up to {budgets[-1]:.2g} FLOPs"
        else:
            finding = (
                f"it is {side} up to {budgets[resolved[-1]]:.2g} FLOPs, and the runs cannot tell "
                "whether the gap crosses zero beyond"
            )
    return Gap(budgets.tolist(), estimates, estimate_of(gaps_at(target)), crossing, finding)


def _zeros(log_flops: Floats, gaps: Floats) -> Floats:
    """Where each draw's falling gap [budgets, draws] reaches zero, or else the nearer end."""
    falling = np.minimum.accumulate(gaps)
    return np.exp([np.interp(0, -draw, log_flops) for draw in falling.T])


class Search(NamedTuple):
    """The NLL by learning rate, at one size and budget."""

    flops: float
    losses: Mapping[float, float]

    @property
    def best_rate(self) -> float | None:
        """The vertex through the best rate and its neighbours. None at the edge of the search."""
        rates = sorted(self.losses)
        best = rates.index(min(rates, key=self.losses.__getitem__))
        if not 0 < best < len(rates) - 1:
            return None
        near = rates[best - 1 : best + 2]
        losses = [self.losses[rate] for rate in near]
        if not np.isfinite(losses).all():
            return rates[best]
        curvature, slope, _ = np.polyfit(np.log(near), losses, 2)
        return float(np.exp(-slope / (2 * curvature))) if curvature > 0 else rates[best]


def best_rate(searches: Sequence[Search], target: float) -> Estimate | None:
    """By a power of the budget, if there are three searches with a minimum.

    The interval always allows for a trend. The value follows one only if the searches resolve it.
    """
    found = [(search.flops, rate) for search in searches if (rate := search.best_rate)]
    if len(found) < 3 or len({flops for flops, _ in found}) < 2:
        return None
    x, y = np.log(found).T
    (slope, level), covariance = np.polyfit(x - math.log(target), y, 1, cov=True)
    slope_margin, margin = student.ppf(0.975, len(x) - 2) * np.sqrt(covariance.diagonal())
    value = level if abs(slope) > slope_margin else y.mean()
    low, high = min(level - margin, value), max(level + margin, value)
    return Estimate(*np.exp(np.clip([value, low, high], -50, 50)).tolist())
