"""A measure against the loop count at inference, with plain networks as level lines."""

from collections.abc import Iterator

from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.results import by_protocol, by_run
from pretrain.report.runs import Group
from pretrain.report.seeds import error_key

# For each task: its measure's key, and the axis label.
MEASURES = {"nll": ("nll", "NLL (nats a token)"), "sudoku": ("solved", "share of puzzles solved")}


def loop_curves(task: str, group: Group) -> Iterator[list[Curve]]:
    """One set for each protocol that was evaluated at several loop counts."""
    key, _ = MEASURES[task]
    plain = {method.label for method in group.methods if method.runs[0].recipe.loop.max == 1}
    fixed = [pair for pair in group.results(task) if pair[1]["protocol"]["adaptive"] is None]
    for members in by_protocol(fixed):
        counts = sorted({result["protocol"]["loops"] for _, result in members})
        if len(counts) < 2:
            continue
        curves = []
        for colour, (label, own) in enumerate(by_run(members).items()):
            at = {result["protocol"]["loops"]: result for result in own}
            x = sorted(at)
            y, errors = ([at[s][name] or 0.0 for s in x] for name in (key, error_key(key)))
            if label in plain and x == [1]:
                curves.append(Curve(label, colour, [1, counts[-1]], y * 2, main=False))
            else:
                curves.append(Curve(label, colour, x, y, errors))
        yield curves


def loop_plots(task: str, group: Group) -> Iterator[Plot]:
    _, measure = MEASURES[task]
    for curves in loop_curves(task, group):
        png = line_plot(curves, xlabel="loops at inference (S)", ylabel=measure)
        yield Plot(f"{task}-by-loops", f"{task}: {measure} by loop count", png)
