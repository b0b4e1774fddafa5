"""Line plots, in which each method keeps its colour."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from pretrain.evaluation.statistics import Mean

COLOURS = 10
_MARKERS = "o^sxD"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 4)))
_MOST_IN_LEGEND = 24
_LONGEST_LABEL = 90
# A logarithmic axis that ends below this holds counts, such as steps.
_LARGEST_COUNT = 10**4


class Curve(NamedTuple):
    """A curve has the colour of its `method`. The `stderr` of each point is its error bar."""

    method: str
    label: str
    x: Sequence[float]
    y: Sequence[Mean]
    is_thin: bool = False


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
    curves: Sequence[Curve], palette: Sequence[str], levels: Mapping[str, float] = {}, **labels: Any
) -> bytes:
    """`palette` has the methods, the most important first. `levels` are horizontal lines."""
    styles = _styles(curves, palette)
    figure = Figure(layout="constrained")
    axes = figure.add_subplot()
    legend: dict[str, Any] = {}
    for curve in sorted(curves, key=lambda curve: palette.index(curve.method)):
        y = [point.value for point in curve.y]
        if curve.label in styles:
            errors = [point.stderr or 0.0 for point in curve.y]
            style = styles[curve.label]
            legend[curve.label] = axes.errorbar(curve.x, y, errors, elinewidth=0.8, ms=4, **style)
        else:
            (line,) = axes.plot(curve.x, y, ".-", color="0.8", linewidth=0.7, ms=2, zorder=1)
            legend[f"{len(curves) - len(styles)} other curves"] = line
    for (name, level), dashes in zip(levels.items(), (":", "--"), strict=False):
        legend[name] = axes.axhline(level, color="0.4", linestyle=dashes, linewidth=1)
    axes.set(**labels)
    axes.grid(alpha=0.25)
    if axes.get_xscale() == "log" and axes.get_xlim()[1] < _LARGEST_COUNT:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")

    # Long names would squeeze the plot, so they go below it.
    is_below = max(map(len, legend)) > 32
    figure.set_size_inches(8.5, 4.2 + (0.18 * len(legend) if is_below else 0))
    place: Any = "outside lower center" if is_below else "outside right upper"
    names = [literal(_shortened(label)) for label in legend]
    figure.legend(legend.values(), names, loc=place, frameon=False, fontsize="small")
    return png_of(figure)


def _styles(curves: Sequence[Curve], palette: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Style the curves of the ten foremost methods, by label. A method's differ in their dashes."""
    foremost = sorted({palette.index(curve.method) for curve in curves})[:COLOURS]
    drawn = Counter[int]()
    styles = []
    for curve in sorted(curves, key=lambda curve: curve.is_thin):
        place = palette.index(curve.method)
        if place in foremost:
            turn = drawn[place]
            drawn[place] += 1
            marker = _MARKERS[(place // COLOURS + turn // len(_DASHES)) % len(_MARKERS)]
            style = {
                "color": f"C{place % COLOURS}",
                "linestyle": _DASHES[turn % len(_DASHES)],
                "marker": "" if curve.is_thin else marker,
                "linewidth": 1.0 if curve.is_thin else 1.8,
            }
            styles.append((turn, curve.label, style))
    # If the legend cannot hold all, every method's first curve comes before any second one.
    styles.sort(key=lambda entry: entry[0])
    return {label: style for _, label, style in styles[:_MOST_IN_LEGEND]}


def _shortened(label: str) -> str:
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[:half]}…{label[-half:]}"
