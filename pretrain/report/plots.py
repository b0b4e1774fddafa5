"""Validation NLL against training FLOPs, as a picture and for a terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from pretrain.run_folder import RunFolder

_COLUMNS, _LINES = 64, 14


@dataclass(frozen=True)
class Curve:
    """`main` marks the run's own loop count, S = loop.max."""

    label: str
    run: int
    main: bool
    flops: list[float]
    nll: list[float]


def nll_curves(folders: Sequence[RunFolder]) -> list[Curve]:
    curves = []
    for run, folder in enumerate(folders):
        summary = folder.summary()
        points = [line for line in folder.metrics() if line.get("val_nll") is not None]
        counts = list(summary["val_nll_by_loops"])
        for loops in reversed(counts):
            label = summary["name"] + f", S = {loops}" * (len(counts) > 1)
            curves.append(
                Curve(
                    label + " (bound)" * summary["val_nll_is_bound"],
                    run,
                    loops == counts[-1],
                    [float(point["flops"]) for point in points],
                    [point["val_nll_by_loops"][loops] for point in points],
                )
            )
    return curves


def save_plot(curves: Sequence[Curve], unigram_nll: float, path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes, dashes = figure.subplots(), ["--", "-.", ":"]
    for index, curve in enumerate(curves):
        axes.plot(
            curve.flops,
            curve.nll,
            "o-" if curve.main else dashes[index % len(dashes)],
            color=f"C{curve.run}",
            linewidth=1.8 if curve.main else 1.0,
            markersize=4,
            label=curve.label.replace("$", r"\$"),
        )
    axes.axhline(unigram_nll, color="grey", linestyle=":", label="unigram")
    axes.set(xlabel="training FLOPs", ylabel="validation NLL (nats a token)")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(path, dpi=150)


def text_plot(curves: Sequence[Curve]) -> str:
    """Each run at its own loop count, drawn with a letter."""
    curves = [curve for curve in curves if curve.main and curve.nll]
    if not curves:
        return ""
    low, high = (pick(nll for curve in curves for nll in curve.nll) for pick in (min, max))
    end = max(curve.flops[-1] for curve in curves)
    grid, legend = np.full((_LINES, _COLUMNS + 1), " "), list[str]()
    for letter, curve in zip("abcdefghijklmnopqrstuvwxyz", curves, strict=False):
        at = np.array(curve.flops) / end * _COLUMNS
        columns = np.arange(round(at[0]), round(at[-1]) + 1)
        depth = (high - np.interp(columns, at, curve.nll)) / (high - low or 1)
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
