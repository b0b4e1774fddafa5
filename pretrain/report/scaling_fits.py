"""The report of `sweep fit`: fit.json, fit.png and a text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.stored import write_bytes, write_json
from pretrain.experiments.scaling import PREDICTED_FLOPS, Estimate, Run, ScalingFit, fit_scaling
from pretrain.experiments.sweep import MAY_VARY_IN_METHOD, Point, Sweep
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences_by_key, read_resolved, without_seeds
from pretrain.report.plots import literal, png_of
from pretrain.report.stored_figures import read_summary
from pretrain.report.tables import text_table


def write_fit(sweep: Sweep, name: str = "fit") -> tuple[dict[str, Any], str]:
    """The fits as data and as text. `name` is for their files."""
    methods = _finished_points(sweep)
    unfinished = len(sweep.points) - sum(map(len, methods.values()))
    fits = {method: _fit(points) for method, points in methods.items()}
    content = {
        "unfinished_points": unfinished,
        "extrapolated_to_flops": PREDICTED_FLOPS,
        "methods": {
            method: asdict(fit) | {"estimates": {k: v._asdict() for k, v in fit.estimates.items()}}
            for method, fit in fits.items()
        },
    }
    picture = sweep.out / f"{name}.png"
    write_json(sweep.out / f"{name}.json", content)
    write_bytes(picture, _plot(fits))
    parts = [_describe(method, fit) for method, fit in fits.items()]
    if unfinished:
        parts.append(f"{unfinished} unfinished points are left out.")
    return content, "\n\n".join([*parts, f"The plots are in {picture}"])


def _finished_points(sweep: Sweep) -> dict[str, list[Point]]:
    methods: dict[str, list[Point]] = defaultdict(list)
    for point in sweep.points:
        if point.folder.finished:
            methods[point.method].append(point)
    if not methods:
        raise UserError(f"no point in {sweep.out} is finished; see `pretrain sweep status`")
    return methods


def _terms(summary: dict[str, Any]) -> dict[str, Any]:
    keys = ("data_fingerprint", "convention", "length", "score_frame", "val_nll_is_given_length")
    return {key: summary[key] for key in (*keys, "validation_fingerprint")}


def _require_one_method(recipes: dict[str, Recipe]) -> None:
    """A point keeps the settings that it began with, which the sweep may since have changed."""
    first_of_size: dict[str, str] = {}
    for name, recipe in recipes.items():
        first = first_of_size.setdefault(recipe.size, name)
        for key, change in differences_by_key(recipes[first], recipe).items():
            if key.removeprefix("teacher.") not in MAY_VARY_IN_METHOD:
                raise UserError(
                    f"{first} and {name} cannot share a curve: {change}. Move the earlier points "
                    "away, and submit the sweep again"
                )


def _fit(points: Sequence[Point]) -> ScalingFit:
    """Of several settings at one size and budget, the best counts, with all its seeds."""
    summaries = [read_summary(point.folder) for point in points]
    recipes = {point.name: read_resolved(point.folder.recipe_file) for point in points}
    _require_one_method(recipes)
    first = _terms(summaries[0])
    cells: dict[tuple[float, float], dict[str, dict[str, Run]]] = defaultdict(dict)
    for point, summary in zip(points, summaries, strict=True):
        for key, value in _terms(summary).items():
            if value != first[key]:
                raise UserError(
                    f"{point.name} differs in {key} from other points of {point.method}, so their "
                    "losses cannot share a curve; give all points the same"
                )
        run = Run(summary["parameters"], float(summary["budget_flops"]), summary["val_nll"])
        settings = fingerprint(without_seeds(recipes[point.name]))
        cells[run.parameters, run.flops].setdefault(settings, {})[point.name] = run
    runs: list[Run] = []
    beaten: list[str] = []
    for cell in cells.values():
        best, *others = sorted(cell.values(), key=lambda own: fmean(r.loss for r in own.values()))
        runs += best.values()
        beaten += [name for other in others for name in other]
    fit = fit_scaling(runs)
    notes = [f"{name} is left out: other settings did better at its size" for name in beaten]
    return replace(fit, notes=[*fit.notes, *notes])


def _interval(estimate: Estimate) -> str:
    if estimate.low is None:
        return f"{estimate.value:.3g} (no interval)"
    return f"{estimate.value:.3g} ({estimate.low:.3g} to {estimate.high:.3g})"


def _describe(method: str, fit: ScalingFit) -> str:
    rows = []
    for curve in fit.curves:
        best = ["-", "-"]
        if not curve.problem:
            best = [f"{curve.best_parameters:,.0f}", f"{curve.best_loss:.3f}"]
        rows.append([f"{curve.flops:.3g}", str(len(curve.losses)), *best])
    lines = [method, text_table(["FLOPs", "runs", "best parameters", "best NLL"], rows)]
    if fit.estimates:
        lines += _describe_laws(fit)
    lines += [f"note: {note}" for note in fit.notes]
    return "\n".join(lines)


def _describe_laws(fit: ScalingFit) -> list[str]:
    shown = {name: _interval(estimate) for name, estimate in fit.estimates.items()}
    beyond = PREDICTED_FLOPS / max(curve.flops for curve in fit.curves if not curve.problem)
    prediction = f"  best size {shown['predicted_parameters']}"
    if "loss_floor" in shown:
        loss_law = "best NLL = E + A C^-b: b = {loss_exponent}, E = {loss_floor}".format(**shown)
        prediction += f", NLL {shown['predicted_loss']}"
    else:
        loss_law = f"among these budgets, best NLL ~ C^-b: b = {shown['loss_slope']}"
    return [
        "C is the budget, and brackets hold 95% bootstrap intervals.",
        f"best size ~ C^a: a = {shown['size_exponent']}",
        loss_law,
        f"EXTRAPOLATION to the 1B run's {PREDICTED_FLOPS:.0e} FLOPs, {beyond:.3g} times the "
        "largest fitted budget:",
        prediction,
    ]


def _plot(fits: Mapping[str, ScalingFit]) -> bytes:
    figure = Figure(figsize=(13, 3.6 * len(fits)), layout="constrained")
    grid = figure.subplots(len(fits), 3, sharex="col", sharey="col", squeeze=False)
    curves = [curve for fit in fits.values() for curve in fit.curves]
    budgets = sorted({curve.flops for curve in curves})
    tried = [parameters for curve in curves for parameters in curve.parameters]
    for (method, fit), (iso, size, loss) in zip(fits.items(), grid, strict=True):
        for curve in fit.curves:
            index = budgets.index(curve.flops)
            label = f"{curve.flops:.3g}"
            if curve.problem:
                label += " (no minimum)"
            iso.plot(curve.parameters, curve.losses, "o", color=f"C{index}", label=label)
            if curve.parabola:
                x = np.geomspace(curve.parameters[0], curve.parameters[-1])
                iso.plot(x, np.polyval(curve.parabola, np.log(x)), color=f"C{index}")
            if not curve.problem:
                iso.plot(curve.best_parameters, curve.best_loss, "k*")
                size.plot(curve.flops, curve.best_parameters, "*", color=f"C{index}", markersize=10)
                loss.plot(curve.flops, curve.best_loss, "*", color=f"C{index}", markersize=10)
        if fit.line:
            sizes, flops, losses = zip(*fit.line, strict=True)
            size.plot(flops, sizes, "k--", linewidth=1)
            loss.plot(flops, losses, "k--", linewidth=1)
        iso.set(xscale="log", xlabel="parameters", ylabel="validation NLL", title=literal(method))
        iso.legend(title="FLOPs", fontsize="small")
        size.set(xscale="log", yscale="log", xlabel="training FLOPs", ylabel="best parameters")
        loss.set(xscale="log", xlabel="training FLOPs", ylabel="best validation NLL")
        size.set_ylim(min(tried) / 1.2, max(tried) * 1.2)
        for axis in (iso.xaxis, size.yaxis):
            axis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
        for axes in (size, loss):
            axes.set_xticks(budgets, [f"{flops:.3g}" for flops in budgets])
        for axes in (iso, size, loss):
            axes.minorticks_off()
            axes.tick_params(labelbottom=True)
    return png_of(figure)
