"""L(N, D) = E + A / N^alpha + B / D^beta, and what it says of a larger budget.

Given the exponents, the law is linear in E, A and B. So every pair on a grid is solved exactly, and
no search can end in a local minimum. The same grid gives draws from the posterior, and every
interval is taken over those draws. Errors are relative, and are weighed by Huber's loss.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from data_pipeline.stored import fingerprint
from pretrain.draws import Floats

FEWEST_CELLS = 8
DRAWS = 600
_PARAMETERS = 5
_EXPONENTS = (0.02, 2.0)
_GRID = 32
_ZOOMS = 4
# In deviations of the other points: where Huber's loss turns linear, and where a point is left out.
_HUBER = 2
_OUTLIER = 6
_LEAST_OUTLIER_NATS = 0.05
_LEAST_NOISE = 1e-4
# The best size is looked for up to this factor outside the tried ones.
_SIZE_RANGE = 1e6
# A crossing is looked for up to this multiple of the target.
CROSSING_RANGE = 100


class Observation(NamedTuple):
    name: str
    parameters: float
    tokens: float
    flops: float
    loss: float


class Cost:
    """This smooth curve through the known pairs gives a token's training FLOPs by network size.

    Beyond them, the cost for each parameter stays level.
    """

    def __init__(self, known: Iterable[tuple[float, float]]) -> None:
        log_sizes, log_costs = np.log([*known]).T
        degree = min(3, len(set(log_sizes)) // 2)
        self._curve = np.polynomial.Polynomial.fit(log_sizes, log_costs - log_sizes, degree)

    def __call__(self, parameters: Floats) -> Floats:
        return parameters * np.exp(self._curve(np.log(parameters).clip(*self._curve.domain)))


class Optimum(NamedTuple):
    """Each array has the compute-optimal value for one budget in each draw."""

    parameters: Floats
    tokens: Floats
    loss: Floats


@dataclass(frozen=True)
class Law:
    """`cells` are the fitted sizes and budgets. Each array has one entry for each draw."""

    cells: Sequence[Observation]
    floor: Floats
    size_scale: Floats
    data_scale: Floats
    alpha: Floats
    beta: Floats
    # The relative deviation of a run from the law.
    noise: Floats
    cost: Cost

    def loss(self, parameters: Floats | float, tokens: Floats | float) -> Floats:
        """Return the loss [..., draws], for arguments that broadcast to that."""
        size_term = self.size_scale / parameters**self.alpha
        return self.floor + size_term + self.data_scale / tokens**self.beta

    def tokens_for(self, flops: float, parameters: Floats) -> Floats:
        return flops / self.cost(parameters)

    def has_best_size(self, flops: float) -> bool:
        """Say whether the loss has a minimum. Otherwise `best` gives one end of its search."""
        sizes = [cell.parameters for cell in self.cells]
        found = np.median(self.best(flops).parameters)
        within = _SIZE_RANGE / 10
        return bool(min(sizes) / within < found < max(sizes) * within)

    def best(self, flops: float) -> Optimum:
        sizes = [cell.parameters for cell in self.cells]
        low = np.full(DRAWS, np.log(min(sizes) / _SIZE_RANGE))
        high = np.full(DRAWS, np.log(max(sizes) * _SIZE_RANGE))
        for _ in range(_ZOOMS):
            tried = np.linspace(low, high, 16)
            losses = self.loss(np.exp(tried), self.tokens_for(flops, np.exp(tried)))
            middle = tried[losses.argmin(0), np.arange(DRAWS)]
            low, high = middle - (tried[1] - tried[0]), middle + (tried[1] - tried[0])
        tokens = self.tokens_for(flops, np.exp(middle))
        return Optimum(np.exp(middle), tokens, self.loss(np.exp(middle), tokens))


def cells_of(runs: Sequence[Observation]) -> list[Observation]:
    """Seeds are averaged, since they share whatever the law misses at their size and budget."""
    groups: dict[tuple[float, float], list[Observation]] = {}
    for run in runs:
        groups.setdefault((run.flops, run.parameters), []).append(run)
    return [
        own[0]._replace(tokens=fmean(r.tokens for r in own), loss=fmean(r.loss for r in own))
        for _, own in sorted(groups.items())
    ]


def can_fit(runs: Sequence[Observation]) -> bool:
    sizes = {run.parameters for run in runs}
    budgets = {run.flops for run in runs}
    return len(cells_of(runs)) >= FEWEST_CELLS and len(sizes) >= 3 and len(budgets) >= 2


class _Grid(NamedTuple):
    """A grid has the least-squares solution for each pair of exponents [G, 2].

    That is (E, A, B), their covariance per unit of noise, and the runs' relative residuals [G, n].
    A and B are for N and D in units of their geometric means.
    """

    exponents: Floats
    terms: Floats
    covariance: Floats
    residuals: Floats


def _columns(runs: Sequence[Observation]) -> tuple[Floats, Floats, Floats]:
    """Return log N, log D and L."""
    parameters, tokens, losses = np.array([(r.parameters, r.tokens, r.loss) for r in runs]).T
    return np.log(parameters), np.log(tokens), losses


def _with_floor_at_least_zero(terms: Floats, covariance: Floats) -> Floats:
    """Return the least-squares solution at E = 0, where E would be negative."""
    return terms - covariance[:, 0] / covariance[:, 0, :1] * np.minimum(terms[:, :1], 0)


def _solve(runs: Sequence[Observation], exponents: Floats, weights: Floats) -> _Grid:
    log_sizes, log_tokens, losses = _columns(runs)
    size_terms = np.exp(-exponents[:, :1] * (log_sizes - log_sizes.mean()))
    data_terms = np.exp(-exponents[:, 1:] * (log_tokens - log_tokens.mean()))
    x = np.stack([np.ones_like(size_terms), size_terms, data_terms], axis=2) / losses[:, None]
    weighted = x * weights[..., None]
    covariance = np.linalg.inv(weighted.swapaxes(1, 2) @ x + 1e-13 * np.eye(3))
    terms = (covariance @ weighted.sum(1)[..., None])[..., 0]
    terms = _with_floor_at_least_zero(terms, covariance)
    return _Grid(exponents, terms, covariance, residuals=1 - (x @ terms[..., None])[..., 0])


def _zoomed(
    solve: Callable[[Floats], _Grid], log_likelihood: Callable[[_Grid], Floats]
) -> tuple[_Grid, Floats]:
    """Narrow a grid to the exponents that the runs allow, and give each pair's probability."""
    low, high = np.full(2, _EXPONENTS[0]), np.full(2, _EXPONENTS[1])
    for _ in range(_ZOOMS):
        alphas, betas = np.meshgrid(*np.linspace(low, high, _GRID).T)
        grid = solve(np.stack([alphas.ravel(), betas.ravel()], axis=1))
        scores = log_likelihood(grid)
        allowed = grid.exponents[scores > scores.max() - 12]
        margin = 2 * (high - low) / _GRID
        low = np.maximum(allowed.min(0) - margin, _EXPONENTS[0])
        high = np.minimum(allowed.max(0) + margin, _EXPONENTS[1])
    chances = np.exp(scores - scores.max())
    return grid, chances / chances.sum()


def _robust_residuals(runs: Sequence[Observation]) -> tuple[Floats, float]:
    """Return the residuals and their spread under least absolute error, which no run can pull."""

    def solve(exponents: Floats) -> _Grid:
        grid = _solve(runs, exponents, np.ones(len(runs)))
        for _ in range(8):
            weights = _LEAST_NOISE / np.maximum(abs(grid.residuals), _LEAST_NOISE)
            grid = _solve(runs, exponents, weights / weights.max(1, keepdims=True))
        return grid

    def log_likelihood(grid: _Grid) -> Floats:
        return -len(runs) * np.log(abs(grid.residuals).mean(1) + _LEAST_NOISE)

    grid, chances = _zoomed(solve, log_likelihood)
    residuals = grid.residuals[chances.argmax()]
    # Such a fit passes through as many runs as it has parameters.
    spread = 1.4826 * np.median(np.sort(abs(residuals))[_PARAMETERS:])
    return residuals, max(float(spread), _LEAST_NOISE)


def outliers(runs: Sequence[Observation]) -> dict[str, float]:
    """Return the nats by which each outlier lies off the others' law, for up to a fifth of all."""
    found: dict[str, float] = {}
    kept = list(runs)
    while can_fit(kept) and len(found) < len(runs) // 5:
        residuals, spread = _robust_residuals(kept)
        worst = int(abs(residuals).argmax())
        nats = float(residuals[worst] * kept[worst].loss)
        if abs(residuals[worst]) < _OUTLIER * spread or abs(nats) < _LEAST_OUTLIER_NATS:
            break
        found[kept.pop(worst).name] = nats
    return found


def fit_law(runs: Sequence[Observation], cost: Cost, generator: np.random.Generator) -> Law:
    cells = cells_of(runs)
    residuals, spread = _robust_residuals(cells)
    weights = _HUBER * spread / np.maximum(abs(residuals), _HUBER * spread)

    def squares(grid: _Grid) -> Floats:
        return grid.residuals**2 @ weights + len(cells) * _LEAST_NOISE**2

    freedom = len(cells) - 3
    grid, chances = _zoomed(
        lambda exponents: _solve(cells, exponents, weights),
        lambda grid: -freedom / 2 * np.log(squares(grid)),
    )
    drawn = generator.choice(len(chances), DRAWS, p=chances)
    noise = np.sqrt(squares(grid)[drawn] / generator.chisquare(freedom, DRAWS))
    covariance = grid.covariance[drawn]
    variances, axes = np.linalg.eigh(covariance)
    along_axes = np.sqrt(variances.clip(min=0)) * generator.normal(size=(DRAWS, 3))
    terms = grid.terms[drawn] + noise[:, None] * (axes @ along_axes[..., None])[..., 0]
    floor, size_term, data_term = _with_floor_at_least_zero(terms, covariance).T
    alpha, beta = grid.exponents[drawn].T
    log_sizes, log_tokens, _ = _columns(cells)
    return Law(
        cells,
        floor=floor,
        size_scale=size_term * np.exp(alpha * log_sizes.mean()),
        data_scale=data_term * np.exp(beta * log_tokens.mean()),
        alpha=alpha,
        beta=beta,
        noise=noise,
        cost=cost,
    )


@dataclass(frozen=True)
class Estimate:
    """An estimate is a value with its 95% interval."""

    value: float
    low: float
    high: float


def estimate_of(draws: Floats) -> Estimate:
    return Estimate(*np.quantile(draws, [0.5, 0.025, 0.975]).tolist())


class HeldOut(NamedTuple):
    """This says how well the law of the smaller budgets predicts the largest.

    `reach` is the log of its ratio to the next. The errors are of the measured NLLs over that law.
    """

    flops: float
    reach: float
    mean_error: float
    largest_error: float
    log_size_error: float


class Forecast:
    """A forecast follows the law beyond the ladder.

    A law that misses its own largest budget, when that is held out, is taken to go on missing at
    that rate, in either direction. Every interval beyond the ladder is widened so. `larger` has the
    parameters and a token's FLOPs of some networks beyond the ladder.
    """

    def __init__(
        self, runs: Sequence[Observation], larger: Sequence[tuple[float, float]] = ()
    ) -> None:
        cost = Cost([*((run.parameters, run.flops / run.tokens) for run in runs), *larger])
        self._generator = np.random.default_rng(int(fingerprint([run.name for run in runs]), 16))
        self.law = fit_law(runs, cost, self._generator)
        self.largest = max(run.flops for run in runs)
        self.held_out = self._hold_out()
        self._size_normals, self.loss_normals, self._run_normals = self._generator.normal(
            size=(3, DRAWS)
        )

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
        """Return how many times further beyond the ladder it lies than the held-out budget did."""
        return max(math.log(flops / self.largest), 0) / self.held_out.reach if self.held_out else 0

    def drift(self, flops: float) -> float:
        """Return what the law's NLL would miss there, at the held-out rate."""
        return self._reaches(flops) * self.held_out.mean_error if self.held_out else 0

    def best(self, flops: float) -> Optimum:
        best = self.law.best(flops)
        size_drift = self._reaches(flops) * self.held_out.log_size_error if self.held_out else 0
        parameters = best.parameters * np.exp((size_drift * self._size_normals).clip(-50, 50))
        loss = best.loss + self.drift(flops) * self.loss_normals
        return Optimum(parameters, self.law.tokens_for(flops, parameters), loss.clip(min=0))

    def loss_of_run(self, *, parameters: float, tokens: float, flops: float) -> Floats:
        """Return the draws of one run's loss, with the scatter of single runs about the law."""
        loss = self.law.loss(parameters, tokens) * (1 + self.law.noise * self._run_normals)
        return (loss + self.drift(flops) * self.loss_normals).clip(min=0)


@dataclass(frozen=True)
class Gap:
    """A gap is a method's best NLL minus the baseline's. It is zero at the budget `crossing`."""

    flops: list[float]
    gaps: list[Estimate]
    at_target: Estimate
    crossing: Estimate | None
    finding: str


def gap_between(method: Forecast, baseline: Forecast, target: float) -> Gap:
    def gaps_at(flops: float) -> Floats:
        # What both laws miss alike cancels.
        drift = method.drift(flops) - baseline.drift(flops)
        return (
            method.law.best(flops).loss
            - baseline.law.best(flops).loss
            + drift * method.loss_normals
        )

    first = max(each.law.cells[0].flops for each in (method, baseline))
    budgets = np.geomspace(first, CROSSING_RANGE * max(target, method.largest), 40)
    gaps = np.array([gaps_at(flops) for flops in budgets])
    estimates = [estimate_of(draws) for draws in gaps]
    signs = [int(each.low > 0) - int(each.high < 0) for each in estimates]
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
    """Return where each draw's falling gap [budgets, draws] reaches zero, or the nearer end."""
    falling = np.minimum.accumulate(gaps)
    return np.exp([np.interp(0, -draw, log_flops) for draw in falling.T])


class Search(NamedTuple):
    """A search has the NLL by learning rate, at one size and budget."""

    flops: float
    losses: Mapping[float, float]

    @property
    def best_rate(self) -> float | None:
        """Return the vertex through the best rate and its neighbours, or None at an edge."""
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
    """Predict the rate as a power of the budget, if there are three searches with a minimum.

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
