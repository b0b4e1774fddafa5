"""What the models make: text, a Sudoku grid by loop count, and two moons by step count."""

import logging
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from data_pipeline.errors import UserError
from data_pipeline.toys.distributions import BINS
from pretrain.batches import Rows
from pretrain.evaluation.context import corpus_for, data_entropy
from pretrain.evaluation.statistics import mean
from pretrain.layouts import FREE
from pretrain.model import load
from pretrain.report.groups import Group
from pretrain.report.palette import COLOURS
from pretrain.report.plots import Plot, literal, png_of
from pretrain.report.results import by_protocol, told_apart
from pretrain.report.runs import Run
from pretrain.report.seeds import Labelled, Result
from pretrain.report.tables import Cell, Table
from pretrain.sampling.prompts import is_collapsed

logger = logging.getLogger(__name__)

SAMPLING_STEPS = 64
SHOWN_CHARACTERS = 400


def _sampled(run: Run, count: int, device: str | None) -> dict[str, Cell]:
    model = load(run.folder.path, device)
    config = model.config
    real = None
    try:
        corpus = corpus_for(model, run.folder)
    except UserError:
        if config.layout in ("prompted", "chat", "fixed"):
            return {"sample": "(its prompts are in the run's data, which is not here)"}
    else:
        real = data_entropy(corpus) if config.layout == "packed" else None
    if config.layout in ("prompted", "chat", "fixed"):
        batch = Rows(corpus, "validation", seed=0).read(np.arange(count))
        rows = np.where(batch.corruptible, FREE, batch.x0)
    else:
        rows = np.tile(model.row_for(prompt="", infill=""), (count, 1))
    samples = model.complete(rows, range(count), model.sampling(steps=SAMPLING_STEPS), seed=0)
    entropy = mean([sample.entropy for sample in samples])
    return {
        "entropy": entropy,
        "data's entropy": real,
        "collapsed": None if real is None else is_collapsed(entropy.value, real),
        "sample": samples[0].text[:SHOWN_CHARACTERS],
    }


def samples_table(group: Group, count: int, device: str | None) -> Table:
    logger.info("drawing %d samples from each leading method, for the report", count)
    rows: list[dict[str, Cell]] = []
    for method in group.ranking[:COLOURS]:
        try:
            rows.append({"method": method.label, **_sampled(method.runs[0], count, device)})
        except UserError as error:
            rows.append({"method": method.label, "sample": f"({error})"})
    note = (
        f"The first of {count} float64 samples from each leading method's first run, with "
        f"{SAMPLING_STEPS} steps for diffusion."
    )
    return Table("samples", "Samples", rows, [note])


def _panels(members: Sequence[Labelled], key: str, draw: Callable[[Axes, Result], None]) -> bytes:
    """A row of panels for each of the first runs, and a column for each value of `key`."""
    members = told_apart(members, key)
    labels = list(dict(members))[:COLOURS]
    shown = {(label, each["protocol"][key]): each for label, each in members if label in labels}
    values = sorted({value for _, value in shown})
    figure = Figure(figsize=(max(4, 2.1 * len(values)), 2.3 * len(labels)), layout="constrained")
    grid = figure.subplots(len(labels), len(values), squeeze=False)
    for axes in grid.flat:
        axes.set_axis_off()
    for (label, value), result in shown.items():
        axes = grid[labels.index(label), values.index(value)]
        draw(axes, result["details"])
        axes.set_title(f"{literal(label)}\n{key}: {value}", size=8)
    return png_of(figure)


def _draw_grid(axes: Axes, grids: Result) -> None:
    cells = zip(grids["puzzle"], grids["solution"], grids["answer"], strict=True)
    for cell, (clue, truth, digit) in enumerate(cells):
        row, column = divmod(cell, 9)
        if clue:
            colour = "black"
        elif digit == truth:
            colour = "tab:blue"
        else:
            colour = "tab:red"
        axes.text(
            column + 0.5,
            row + 0.55,
            str(digit) if digit < 10 else "?",
            color=colour,
            weight="normal" if digit == truth else "bold",
            ha="center",
            va="center",
            size=8,
        )
    for lines in (axes.hlines, axes.vlines):
        lines(range(10), 0, 9, "grey", linewidths=[1.4, 0.3, 0.3])
    axes.set(xlim=(-0.1, 9.1), ylim=(9.1, -0.1), aspect=1)


def _draw_points(axes: Axes, details: Result) -> None:
    x, y = np.array(details["points"]).T
    axes.hist2d(x, y, bins=BINS, range=[(0.5, BINS + 0.5)] * 2, cmap="Blues", cmin=1, vmin=-2)


def sudoku_plots(results: Sequence[Labelled]) -> Iterator[Plot]:
    note = "The first held-out puzzle. Clues are black, right cells blue, and wrong ones bold red."
    for members in by_protocol(results):
        yield Plot("sudoku", "Sudoku by loop count", _panels(members, "loops", _draw_grid), [note])


def moons_plots(results: Sequence[Labelled]) -> Iterator[Plot]:
    uncooled = [(label, each) for label, each in results if each["protocol"]["temperature"] == 1]
    for members in by_protocol(uncooled):
        yield Plot("moons", "Two moons by step count", _panels(members, "steps", _draw_points))
