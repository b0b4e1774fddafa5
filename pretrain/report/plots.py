"""Plots, as pictures and for a terminal."""

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from pretrain.evaluation.statistics import Mean
from pretrain.report.palette import COLOURS, Palette

_COLUMNS = 64
_LINES = 14
_MARKERS = "o^sxD"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 4)))
_MOST_IN_LEGEND = 24
_LONGEST_LABEL = 90
# A logarithmic axis that ends below this holds counts, such as steps.
_LARGEST_COUNT = 10**4
MOST_PANELS = 12


@dataclass(frozen=True)
class Curve:
    """The label starts with the method's. Curves that are not `main` are drawn thin."""

    label: str
    x: Sequence[float]
    y: Sequence[float]
    errors: Sequence[float] | None = None
    main: bool = True

    @classmethod
    def of(cls, label: str, x: Sequence[float], y: Sequence[Mean], *, main: bool = True) -> "Curve":
        errors = [each.stderr or 0.0 for each in y]
        return cls(label, x=x, y=[each.value for each in y], errors=errors, main=main)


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
    curves: Sequence[Curve], palette: Palette, levels: Mapping[str, float] = {}, **labels: str
) -> bytes:
    return panel_plot({"": curves}, palette, levels, **labels)


def _styles(curves: Sequence[Curve], palette: Palette) -> dict[str, dict[str, Any]]:
    """By label, for the curves that get a colour. Those of one method differ in their dashes."""
    foremost = palette.foremost(curve.label for curve in curves)
    chosen = {curve.label: curve for curve in curves if palette.place(curve.label) in foremost}
    # If the legend cannot hold all, every method's first curve comes before any second one.
    drawn = Counter[int]()
    turns = {}
    for label in sorted(chosen, key=lambda label: not chosen[label].main):
        turns[label] = drawn[palette.place(label)]
        drawn[palette.place(label)] += 1
    styles = {}
    for label in sorted(sorted(turns, key=turns.__getitem__)[:_MOST_IN_LEGEND], key=palette.place):
        place = palette.place(label)
        main = chosen[label].main
        marker = _MARKERS[(place // COLOURS + turns[label] // len(_DASHES)) % len(_MARKERS)]
        styles[label] = {
            "color": f"C{place % COLOURS}",
            "linestyle": _DASHES[turns[label] % len(_DASHES)],
            "marker": marker if main else "",
            "linewidth": 1.8 if main else 1.0,
        }
    return styles


def panel_plot(
    panels: Mapping[str, Sequence[Curve]],
    palette: Palette,
    levels: Mapping[str, float] = {},
    **labels: str,
) -> bytes:
    """Panels by title, with one legend: beside them, or below if it would squeeze them."""
    panels = dict(islice(panels.items(), MOST_PANELS))
    styles = _styles([curve for curves in panels.values() for curve in curves], palette)
    rows = math.ceil(len(panels) / 3)
    columns = min(len(panels), 3)
    long_names = max(map(len, styles), default=0) > 32
    below = columns > 1 or long_names
    abreast = 3 if columns > 1 and not long_names else 1
    height = 4.2 if columns == 1 else 2.8 * rows
    if below:
        height += 0.18 * (len(styles) + len(levels)) / abreast
    figure = Figure(figsize=(8.5, height), layout="constrained")
    coloured: dict[str, Any] = {}
    grey: dict[str, Any] = {}
    level_lines: dict[str, Any] = {}
    for number, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number)
        for curve in curves:
            if curve.label in styles:
                coloured[curve.label] = axes.errorbar(
                    curve.x,
                    curve.y,
                    curve.errors,
                    elinewidth=0.8,
                    markersize=4,
                    **styles[curve.label],
                )
            else:
                (grey[curve.label],) = axes.plot(
                    curve.x, curve.y, ".-", color="0.8", linewidth=0.7, markersize=2, zorder=1
                )
        for (name, y), dashes in zip(levels.items(), (":", "--"), strict=False):
            level_lines[name] = axes.axhline(y, color="0.4", linestyle=dashes, linewidth=1)
        axes.set(title=literal(title), **labels)
        if axes.get_yscale() == "log":
            axes.yaxis.set_major_formatter(LogFormatter())
            axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.4)))
        if axes.get_xscale() == "log" and axes.get_xlim()[1] < _LARGEST_COUNT:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    entries = [(label, coloured[label]) for label in styles]
    if grey:
        entries.append((f"{len(grey)} other curves", next(iter(grey.values()))))
    entries += level_lines.items()
    place: Any = "outside lower center" if below else "outside right upper"
    figure.legend(
        [line for _, line in entries],
        [literal(_shortened(label)) for label, _ in entries],
        loc=place,
        ncols=abreast,
        frameon=False,
        fontsize="small",
    )
    return png_of(figure)


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"


def text_plot(curves: Sequence[Curve]) -> str:
    """NLL against FLOPs, with a letter for each main curve."""
    curves = [curve for curve in curves if curve.main and len(curve.y) > 1]
    if not curves:
        return ""
    low = min(min(curve.y) for curve in curves)
    high = max(max(curve.y) for curve in curves)
    end = max(curve.x[-1] for curve in curves)
    grid = np.full((_LINES, _COLUMNS + 1), " ")
    legend: list[str] = []
    for letter, curve in zip("abcdefghij", curves, strict=False):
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
