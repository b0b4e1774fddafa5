"""The report of `sweep fit`: fit.json, fit.png and a text."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from data_pipeline.errors import UserError
from data_pipeline.stored import write_json
from pretrain.experiments.scaling import (
    PREDICTED_FLOPS,
    Estimate,
    Run,
    ScalingFit,
    fit_scaling,
    predict,
)
from pretrain.experiments.sweep import Sweep
from pretrain.report.plots import literal
from pretrain.report.tables import text_table


def write_fit(sweep: Sweep) -> tuple[dict[str, Any], str]:
    """The fits as data and as text."""
    runs, unfinished = _finished_runs(sweep)
    fits = {method: fit_scaling(own) for method, own in runs.items()}
    content = {
        "unfinished_points": unfinished,
        "extrapolated_to_flops": PREDICTED_FLOPS,
        "methods": {
            method: asdict(fit) | {"estimates": {k: v._asdict() for k, v in fit.estimates.items()}}
            for method, fit in fits.items()
        },
    }
    write_json(sweep.out / "fit.json", content)
    _plot(fits, sweep.out / "fit.png")
    parts = [_describe(method, fit) for method, fit in fits.items()]
    parts += [f"{unfinished} unfinished points are left out."] * bool(unfinished)
    return content, "\n\n".join([*parts, f"The plots are in {sweep.out / 'fit.png'}"])


def _finished_runs(sweep: Sweep) -> tuple[dict[str, list[Run]], int]:
    finished = [(point, point.folder.summary()) for point in sweep.points if point.folder.finished]
    if not finished:
        raise UserError(f"no point in {sweep.out} is finished; see `pretrain sweep status`")
    runs: dict[str, list[Run]] = defaultdict(list)
    first: dict[str, dict[str, Any]] = {}
    for point, summary in finished:
        for key in ("data_fingerprint", "convention", "length", "score_frame"):
            if summary[key] != first.setdefault(point.method, summary)[key]:
                raise UserError(
                    f"{point.name} differs in {key} from other points of {point.method}, so their "
                    "losses cannot share a curve; give all points the same"
                )
        runs[point.method].append(
            Run(summary["parameters"], float(summary["budget_flops"]), summary["val_nll"])
        )
    return runs, len(sweep.points) - len(finished)


def _interval(estimate: Estimate) -> str:
    interval = (
        "no interval" if estimate.low is None else f"{estimate.low:.3g} to {estimate.high:.3g}"
    )
    return f"{estimate.value:.3g} ({interval})"


def _describe(method: str, fit: ScalingFit) -> str:
    rows = [
        [f"{curve.flops:.3g}", str(len(curve.losses))]
        + (
            ["-", "-"]
            if curve.problem
            else [f"{curve.best_parameters:,.0f}", f"{curve.best_loss:.3f}"]
        )
        for curve in fit.curves
    ]
    lines = [method, text_table(["FLOPs", "runs", "best parameters", "best NLL"], rows)]
    if fit.estimates:
        shown = {name: _interval(estimate) for name, estimate in fit.estimates.items()}
        beyond = PREDICTED_FLOPS / max(curve.flops for curve in fit.curves if not curve.problem)
        lines += [
            "C is the budget, and brackets hold 95% bootstrap intervals.",
            f"best size ~ C^a: a = {shown['size_exponent']}",
            f"best NLL = E + A C^-b: b = {shown['loss_exponent']}, E = {shown['loss_floor']}",
            f"EXTRAPOLATION to the 1B run's {PREDICTED_FLOPS:.0e} FLOPs, {beyond:.3g} times the "
            "largest fitted budget:",
            f"  best size {shown['predicted_parameters']}, NLL {shown['predicted_loss']}",
        ]
    return "\n".join([*lines, *(f"note: {note}" for note in fit.notes)])


def _plot(fits: Mapping[str, ScalingFit], path: Path) -> None:
    figure = Figure(figsize=(13, 3.6 * len(fits)), layout="constrained")
    for (method, fit), (iso, size, loss) in zip(
        fits.items(), figure.subplots(len(fits), 3, squeeze=False), strict=True
    ):
        for index, curve in enumerate(fit.curves):
            label = f"{curve.flops:.3g}" + " (no minimum)" * bool(curve.problem)
            iso.plot(curve.parameters, curve.losses, "o", color=f"C{index}", label=label)
            if curve.parabola:
                x = np.geomspace(curve.parameters[0], curve.parameters[-1])
                iso.plot(x, np.polyval(curve.parabola, np.log(x)), color=f"C{index}")
            if not curve.problem:
                iso.plot(curve.best_parameters, curve.best_loss, "k*")
                size.plot(curve.flops, curve.best_parameters, "*", color=f"C{index}", markersize=10)
                loss.plot(curve.flops, curve.best_loss, "*", color=f"C{index}", markersize=10)
        if fit.estimates:
            flops = np.geomspace(fit.curves[0].flops, fit.curves[-1].flops)
            laws = {name: estimate.value for name, estimate in fit.estimates.items()}
            for axes, values in zip((size, loss), predict(laws, flops), strict=True):
                axes.plot(flops, values, "k--", linewidth=1)
        iso.set(xscale="log", xlabel="parameters", ylabel="validation NLL", title=literal(method))
        iso.legend(title="FLOPs", fontsize="small")
        size.set(xscale="log", yscale="log", xlabel="training FLOPs", ylabel="best parameters")
        loss.set(xscale="log", xlabel="training FLOPs", ylabel="best validation NLL")
    figure.savefig(path, dpi=130)
