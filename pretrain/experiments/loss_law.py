"""L(N, D) = E + A / N^alpha + B / D^beta, fitted to all the runs of a method.

Given the exponents, the law is linear in E, A and B. So every pair on a grid is solved exactly, and
no search can end in a local minimum. The same grid gives draws from the posterior, and every
interval is taken over those draws. Errors are relative, and are weighed by Huber's loss.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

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


class Observation(NamedTuple):
    name: str
    parameters: float
    tokens: float
    flops: float
    loss: float


class Cost:
    """A token's training FLOPs by the network's size: a smooth curve through the known pairs.

    Beyond them, the cost for each parameter stays level.
    """

    def __init__(self, known: Iterable[tuple[float, float]]) -> None:
        log_sizes, log_costs = np.log([*known]).T
        degree = min(3, len(set(log_sizes)) // 2)
        self._curve = np.polynomial.Polynomial.fit(log_sizes, log_costs - log_sizes, degree)

    def __call__(self, parameters: Floats) -> Floats:
        return parameters * np.exp(self._curve(np.log(parameters).clip(*self._curve.domain)))


class Best(NamedTuple):
    """For one budget, in each draw."""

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
        """[..., draws], for arguments that broadcast to that."""
        size_term = self.size_scale / parameters**self.alpha
        return self.floor + size_term + self.data_scale / tokens**self.beta

    def tokens_for(self, flops: float, parameters: Floats) -> Floats:
        return flops / self.cost(parameters)

    def has_best_size(self, flops: float) -> bool:
        """Otherwise the loss falls all the way to one end of the search, which `best` gives."""
        sizes = [cell.parameters for cell in self.cells]
        found = np.median(self.best(flops).parameters)
        within = _SIZE_RANGE / 10
        return bool(min(sizes) / within < found < max(sizes) * within)

    def best(self, flops: float) -> Best:
        sizes = [cell.parameters for cell in self.cells]
        low = np.full(DRAWS, np.log(min(sizes) / _SIZE_RANGE))
        high = np.full(DRAWS, np.log(max(sizes) * _SIZE_RANGE))
        for _ in range(_ZOOMS):
            tried = np.linspace(low, high, 16)
            losses = self.loss(np.exp(tried), self.tokens_for(flops, np.exp(tried)))
            middle = tried[losses.argmin(0), np.arange(DRAWS)]
            low, high = middle - (tried[1] - tried[0]), middle + (tried[1] - tried[0])
        tokens = self.tokens_for(flops, np.exp(middle))
        return Best(np.exp(middle), tokens, self.loss(np.exp(middle), tokens))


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
    """For each pair of exponents [G, 2]: (E, A, B), their covariance per unit of noise, and the
    runs' relative residuals [G, n]. A and B are for N and D in units of their geometric means.
    """

    exponents: Floats
    terms: Floats
    covariance: Floats
    residuals: Floats


def _columns(runs: Sequence[Observation]) -> tuple[Floats, Floats, Floats]:
    """log N, log D and L."""
    parameters, tokens, losses = np.array([(r.parameters, r.tokens, r.loss) for r in runs]).T
    return np.log(parameters), np.log(tokens), losses


def _with_floor_at_least_zero(terms: Floats, covariance: Floats) -> Floats:
    """The least-squares solution at E = 0, where E would be negative."""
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
    """A grid that is narrowed to the exponents that the runs allow, and each pair's probability."""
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
    """From the law with the least absolute error, which no one run can pull; and their spread."""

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
    """By name, the nats by which a run lies off the law of the others. At most a fifth are."""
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
