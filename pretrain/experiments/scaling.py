"""Scaling laws from IsoFLOP runs.

At each budget C, a parabola in log N through the runs gives the best size N* and its loss L*.
Across budgets, N* = k C^a and L* = E + A C^-alpha.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from pretrain.draws import Floats
from pretrain.experiments.scaling_law import Estimate

RESAMPLES = 500
BUDGETS_FOR_A_FLOOR = 4
_DEEPEST_DIVE = 0.02


class Run(NamedTuple):
    parameters: float
    flops: float
    loss: float


@dataclass(frozen=True)
class IsoFlop:
    """The runs of one budget. `problem` says why they give no optimum."""

    flops: float
    parameters: list[float]
    losses: list[float]
    parabola: list[float] | None = None
    best_parameters: float | None = None
    best_loss: float | None = None
    problem: str | None = None


@dataclass(frozen=True)
class ScalingFit:
    """`line` follows the laws from the smallest fitted budget to the largest."""

    curves: list[IsoFlop]
    estimates: dict[str, Estimate] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    line: list[Run] = field(default_factory=list)


def fit_scaling(runs: Sequence[Run], target: float) -> ScalingFit:
    """The predictions are for the budget `target`."""
    budgets = sorted({run.flops for run in runs})
    curves = [_isoflop(flops, [run for run in runs if run.flops == flops]) for flops in budgets]
    notes = [f"{curve.flops:.3g} FLOPs: {curve.problem}" for curve in curves if curve.problem]
    usable = [curve for curve in curves if curve.problem is None]
    if len(usable) < 3:
        # A line fits two budgets exactly, so nothing would give it an interval.
        notes.append(
            f"too few points for a power law: it needs 3 budgets with a minimum, not {len(usable)}"
        )
        return ScalingFit(curves, notes=notes)
    flops = np.array([curve.flops for curve in usable])
    sizes = np.array([curve.best_parameters for curve in usable])
    losses = np.array([curve.best_loss for curve in usable])
    scales = flops / target
    laws = _laws(scales, sizes, losses)
    resampled = _bootstrap(usable, scales, sizes, losses, laws)
    estimates = {}
    for name, value in laws.items():
        low, high = np.quantile([each[name] for each in resampled], [0.025, 0.975]).tolist()
        estimates[name] = Estimate(value, low, high)
    if len(usable) < BUDGETS_FOR_A_FLOOR:
        # The slope holds among these budgets. Followed further, it would pass through the floor.
        estimates["loss_slope"] = estimates.pop("loss_exponent")
        del estimates["loss_floor"], estimates["predicted_loss"]
        notes.append(
            f"under {BUDGETS_FOR_A_FLOOR} budgets cannot show a floor, so no NLL is predicted"
        )
    span = np.geomspace(flops[0], flops[-1], 20)
    line_sizes, line_losses = _predict(laws, span / target)
    line = list(map(Run, line_sizes.tolist(), span.tolist(), line_losses.tolist()))
    return ScalingFit(curves, estimates, notes, line)


def _vertex(log_sizes: Floats, losses: Floats) -> tuple[Floats, float, float]:
    """The parabola, and its lowest point within the range of the sizes."""
    parabola = np.polyfit(log_sizes, losses, 2)
    curvature, slope, _ = parabola
    candidates = [log_sizes.min(), log_sizes.max()]
    if curvature > 0:
        candidates.append(np.clip(-slope / (2 * curvature), log_sizes.min(), log_sizes.max()))
    best = min(candidates, key=lambda x: float(np.polyval(parabola, x)))
    return parabola, float(np.exp(best)), float(np.polyval(parabola, best))


def _isoflop(flops: float, runs: Sequence[Run]) -> IsoFlop:
    sizes, _, losses = np.array(sorted(runs)).T
    curve = IsoFlop(flops, parameters=sizes.tolist(), losses=losses.tolist())
    distinct = np.unique(sizes)
    if len(distinct) < 3:
        return replace(curve, problem=f"too few sizes ({len(distinct)}); a parabola needs 3")
    parabola, size, loss = _vertex(np.log(sizes), losses)
    measured = distinct[np.argmin([losses[sizes == each].mean() for each in distinct])]
    for edge, direction in ((distinct[0], "smaller"), (distinct[-1], "larger")):
        if np.isclose([measured, size], edge).any():
            problem = f"the minimum lies at the edge of the grid; add {direction} sizes"
            return replace(curve, parabola=parabola.tolist(), problem=problem)
    # A parabola that dives far under every run has been bent by a bad one.
    if losses.min() - loss > max(np.sort(losses)[1] - losses.min(), _DEEPEST_DIVE * losses.min()):
        return replace(curve, parabola=parabola.tolist(), problem="the runs lie on no parabola")
    return replace(curve, parabola=parabola.tolist(), best_parameters=size, best_loss=loss)


def _laws(scales: Floats, sizes: Floats, losses: Floats) -> dict[str, float]:
    """`scales` are the budgets, as multiples of the target."""
    x = np.log(scales)
    a, log_size = np.polyfit(x, np.log(sizes), 1)
    # For each candidate floor the rest is a straight line; the best is judged on the losses.
    steps = 2000 if len(scales) >= BUDGETS_FOR_A_FLOOR else 1
    floors = np.linspace(0, losses.min(), steps, endpoint=False)
    slopes, intercepts = np.polyfit(x, np.log(losses[:, None] - floors), 1)
    fitted = floors + np.exp(intercepts + x[:, None] * slopes)
    best = ((fitted - losses[:, None]) ** 2).sum(0).argmin()
    return {
        "size_exponent": float(a),
        "loss_exponent": float(-slopes[best]),
        "loss_floor": float(floors[best]),
        "predicted_parameters": float(np.exp(log_size)),
        "predicted_loss": float(floors[best] + np.exp(intercepts[best])),
    }


def _predict(laws: dict[str, float], scale: Floats) -> tuple[Floats, Floats]:
    """The best size and its loss at each budget."""
    floor = laws["loss_floor"]
    return (
        laws["predicted_parameters"] * scale ** laws["size_exponent"],
        floor + (laws["predicted_loss"] - floor) * scale ** -laws["loss_exponent"],
    )


def _bootstrap(
    curves: Sequence[IsoFlop], scales: Floats, sizes: Floats, losses: Floats, laws: dict[str, float]
) -> list[dict[str, float]]:
    """Resample the runs' residuals from their parabolas, and the optima's from the laws."""
    generator = np.random.default_rng(0)

    def resample(residuals: Floats, fitted: int, count: int) -> Floats:
        # Residuals are smaller than the errors, by the freedom that the fit used up, and few of
        # them say little of the errors' size. The chi-square draw allows for both.
        inflation = np.sqrt(len(residuals) / generator.chisquare(max(len(residuals) - fitted, 1)))
        return inflation * generator.choice(residuals, count) * generator.choice([-1, 1], count)

    logs = [np.log(curve.parameters) for curve in curves]
    smooth = [np.polyval(curve.parabola or [], x) for curve, x in zip(curves, logs, strict=True)]
    within = np.concatenate([curve.losses for curve in curves]) - np.concatenate(smooth)
    law_sizes, law_losses = _predict(laws, scales)
    count = len(curves)
    loss_terms = 3 if count >= BUDGETS_FOR_A_FLOOR else 2
    results = []
    for _ in range(RESAMPLES):
        optima = [
            _vertex(x, y + resample(within, fitted=3 * count, count=len(x)))[1:]
            for x, y in zip(logs, smooth, strict=True)
        ]
        new_sizes, new_losses = np.array(optima).T
        size_noise = resample(np.log(sizes / law_sizes), fitted=2, count=count)
        loss_noise = resample(np.log(losses / law_losses), fitted=loss_terms, count=count)
        new_sizes *= law_sizes / sizes * np.exp(size_noise.clip(-9, 9))
        new_losses *= law_losses / losses * np.exp(loss_noise.clip(-9, 9))
        results.append(_laws(scales, new_sizes, new_losses.clip(min=1e-9)))
    return results
