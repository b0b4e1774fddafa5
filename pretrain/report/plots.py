"""Plots, as pictures and for a terminal."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

_COLUMNS = 64
_LINES = 14
_MARKERS = "o^sxD"


@dataclass(frozen=True)
class Curve:
    """Curves of one `colour` belong together. Those that are not `main` are drawn thin."""

    label: str
    colour: int
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] | None = None
    main: bool = True


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    png: bytes
    notes: Sequence[str] = ()


def literal(text: str) -> str:
    """matplotlib would read text between dollar signs as a formula."""
    return text.replace("$", r"\$")


def png_of(figure: Figure) -> bytes:
    out = io.BytesIO()
    figure.savefig(out, format="png", dpi=130)
    return out.getvalue()


def line_plot(
    curves: Sequence[Curve], level: tuple[str, float] | None = None, **labels: str
) -> bytes:
    return panel_plot({"": curves}, level, **labels)


def panel_plot(
    panels: Mapping[str, Sequence[Curve]], level: tuple[str, float] | None = None, **labels: str
) -> bytes:
    """Panels by title, with one legend: beside them, or below if it would squeeze them."""
    names = {curve.label for curves in panels.values() for curve in curves}
    rows = math.ceil(len(panels) / 3)
    columns = min(len(panels), 3)
    long_names = max(map(len, names), default=0) > 32
    below = columns > 1 or long_names
    abreast = 3 if columns > 1 and not long_names else 1
    height = 4.2 if columns == 1 else 2.8 * rows
    if below:
        height += 0.2 * len(names) / abreast
    figure = Figure(figsize=(8.5, height), layout="constrained")
    legend: dict[str, Any] = {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        dashes = ["--", "-.", ":"]
        for index, curve in enumerate(curves):
            legend[literal(curve.label)] = axes.errorbar(
                curve.x,
                curve.y,
                curve.errors,
                fmt="-" if curve.main else dashes[index % len(dashes)],
                # There are ten colours.
                marker=_MARKERS[curve.colour // 10 % len(_MARKERS)] if curve.main else "",
                color=f"C{curve.colour}",
                linewidth=1.8 if curve.main else 1.0,
                elinewidth=0.8,
                markersize=4,
            )
        if level is not None:
            level_name, level_y = level
            legend[level_name] = axes.axhline(level_y, color="grey", linestyle=":")
        axes.set(title=title, **labels)
        if axes.get_yscale() == "log":
            axes.yaxis.set_major_formatter(LogFormatter())
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
        axes.grid(alpha=0.25)
    place: Any = "outside lower center" if below else "outside right upper"
    figure.legend(
        legend.values(), legend, loc=place, ncols=abreast, frameon=False, fontsize="small"
    )
    return png_of(figure)


def text_plot(curves: Sequence[Curve]) -> str:
    """NLL against FLOPs, with a letter for each main curve."""
    curves = [curve for curve in curves if curve.main and len(curve.y)]
    if not curves:
        return ""
    low = min(min(curve.y) for curve in curves)
    high = max(max(curve.y) for curve in curves)
    end = max(curve.x[-1] for curve in curves)
    grid = np.full((_LINES, _COLUMNS + 1), " ")
    legend: list[str] = []
    for letter, curve in zip("abcdefghijklmnopqrstuvwxyz", curves, strict=False):
        at = np.array(curve.x) / end * _COLUMNS
        columns = np.arange(round(at[0]), round(at[-1]) + 1)
        depth = (high - np.interp(columns, at, curve.y)) / (high - low or 1)
        lines = np.rint(depth * (_LINES - 1)).astype(int)
        # Where curves meet, they take turns.
        free = (grid[lines, columns] == " ") | (columns % (len(legend) + 1) == 0)
        grid[lines[free], columns[free]] = letter
        legend.append(f"{letter}: {curve.label}")
    levels = np.linspace(high, low, _LINES)
    body = [
        f"{level:7.2f} |{''.join(line)}".rstrip() for level, line in zip(levels, grid, strict=True)
    ]
    axis = [" " * 8 + "+" + "-" * (_COLUMNS + 1), f"{0:9}{f'{end:.3g} FLOPs':>{_COLUMNS + 1}}"]
    return "\n".join(["val NLL", *body, *axis, "   ".join(legend)])
