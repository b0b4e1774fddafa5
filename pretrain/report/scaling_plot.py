"""fit.png, from the content of fit.json: all methods together, and then each one's parabolas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator

from pretrain.report.plots import literal, png_of

Facts = dict[str, Any]

_COLUMNS = 3


def fit_plot(content: Facts) -> bytes:
    methods = content["methods"]
    rows = 1 + math.ceil(len(methods) / _COLUMNS)
    figure = Figure(figsize=(13, 3.8 * rows), layout="constrained")
    size, loss, gap = (figure.add_subplot(rows, _COLUMNS, place) for place in (1, 2, 3))
    budgets = sorted({curve["flops"] for facts in methods.values() for curve in facts["curves"]})
    for number, (name, facts) in enumerate(methods.items()):
        colour = f"C{number}"
        _parabolas(figure.add_subplot(rows, _COLUMNS, _COLUMNS + 1 + number), name, facts, budgets)
        minima = [curve for curve in facts["curves"] if not curve["problem"]]
        line = facts["law"]["line"] if facts["law"] else []
        for axes, key in ((size, "parameters"), (loss, "loss")):
            vertices = [curve[f"best_{key}"] for curve in minima]
            flops = [curve["flops"] for curve in minima]
            axes.plot(flops, vertices, "*", color=colour, markersize=9, label=literal(name))
            _band(axes, [each["flops"] for each in line], [each[key] for each in line], colour)
        if name in content["gaps"]:
            _band(gap, content["gaps"][name]["flops"], content["gaps"][name]["gaps"], colour)
    gap.set(ylabel=literal(f"best NLL minus that of {content['baseline']}"))
    size.set(ylabel="best parameters")
    loss.set(ylabel="best validation NLL")
    has_laws = any(facts["law"] for facts in methods.values())
    for axes in (size, loss, gap):
        if not any(np.size(line.get_xdata()) for line in axes.lines):
            axes.remove()
            continue
        axes.set(xscale="log", xlabel="training FLOPs", yscale="log" if axes is size else "linear")
        axes.grid(alpha=0.25)
        if has_laws:
            axes.axvline(content["extrapolated_to_flops"], color="0.5", linestyle=":")
        if axes is gap:
            gap.axhline(0, color="0.3", linewidth=1)
        if axes is size:
            size.legend(title="stars: parabolas; bands: L(N, D)", fontsize="small")
    return png_of(figure)


def _band(axes: Axes, flops: Sequence[float], estimates: Sequence[Facts], colour: str) -> None:
    value, low, high = ([each[key] for each in estimates] for key in ("value", "low", "high"))
    axes.plot(flops, value, color=colour, linewidth=1.2)
    axes.fill_between(flops, low, high, color=colour, alpha=0.15, linewidth=0)


def _parabolas(axes: Axes, name: str, facts: Facts, budgets: Sequence[float]) -> None:
    if not facts["curves"]:
        axes.set(title=literal(f"{name}: no run can be fitted"), xticks=[], yticks=[])
        return
    for curve in facts["curves"]:
        colour = f"C{budgets.index(curve['flops'])}"
        label = f"{curve['flops']:.3g}" + (" (no minimum)" if curve["problem"] else "")
        axes.plot(curve["parameters"], curve["losses"], "o", color=colour, label=label)
        if curve["parabola"]:
            x = np.geomspace(curve["parameters"][0], curve["parameters"][-1])
            axes.plot(x, np.polyval(curve["parabola"], np.log(x)), color=colour)
        if not curve["problem"]:
            axes.plot(curve["best_parameters"], curve["best_loss"], "k*")
    axes.set(xscale="log", xlabel="parameters", ylabel="validation NLL", title=literal(name))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=EngFormatter(sep=""))
    axes.minorticks_off()
    axes.legend(title="FLOPs", fontsize="small")
