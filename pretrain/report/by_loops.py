"""A measure against the loop count at inference, with plain networks as level lines."""

from collections.abc import Container, Iterator, Sequence

from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.results import by_protocol, by_run, protocol_note, task_title, told_apart
from pretrain.report.runs import Group
from pretrain.report.seeds import Labelled, error_key

# For each task: its measure's key, and the axis label.
MEASURES = {"nll": ("nll", "NLL (nats a token)"), "sudoku": ("solved", "share of puzzles solved")}


def loop_curves(task: str, members: Sequence[Labelled], plain: Container[str]) -> list[Curve]:
    key, _ = MEASURES[task]
    most, curves = max(result["protocol"]["loops"] for _, result in members), []
    for colour, (label, own) in enumerate(by_run(told_apart(members, "loops")).items()):
        own.sort(key=lambda result: result["protocol"]["loops"])
        x = [result["protocol"]["loops"] for result in own]
        y, errors = ([result[name] or 0.0 for result in own] for name in (key, error_key(key)))
        if label in plain:
            curves.append(Curve(label, colour, [1, most], y * 2, main=False))
        else:
            curves.append(Curve(label, colour, x, y, errors))
    return curves


def loop_plots(task: str, group: Group) -> Iterator[Plot]:
    _, measure = MEASURES[task]
    plain = {method.label for method in group.methods if method.runs[0].recipe.loop.max == 1}
    fixed = [pair for pair in group.results(task) if pair[1]["protocol"]["adaptive"] is None]
    for members in by_protocol(fixed):
        if len({result["protocol"]["loops"] for _, result in members}) > 1:
            curves, first = loop_curves(task, members, plain), members[0][1]
            yield Plot(
                f"{task}-by-loops",
                f"{task_title(task, first)}: {measure} by loop count",
                line_plot(curves, xlabel="loops at inference (S)", ylabel=measure),
                [protocol_note(first)],
            )
