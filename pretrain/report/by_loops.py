"""A measure against the loop count at inference, with plain networks as level lines."""

from collections.abc import Container, Iterator, Sequence

from pretrain.evaluation.tasks import Measure
from pretrain.report.groups import Group
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.results import by_protocol, by_run, protocol_note, task_title, told_apart
from pretrain.report.seeds import Labelled, error_key


def loop_curves(key: str, members: Sequence[Labelled], plain: Container[str]) -> list[Curve]:
    most = max(result["protocol"]["loops"] for _, result in members)
    curves = []
    for label, own in by_run(told_apart(members, "loops")).items():
        own.sort(key=lambda result: result["protocol"]["loops"])
        x = [result["protocol"]["loops"] for result in own]
        y = [result[key] for result in own]
        errors = [result.get(error_key(key)) or 0.0 for result in own]
        if label in plain:
            curves.append(Curve(label, x=[1, most], y=[y[0], y[0]], main=False))
        else:
            curves.append(Curve(label, x=x, y=y, errors=errors))
    return curves


def loop_plots(task: str, measure: Measure, group: Group) -> Iterator[Plot]:
    plain = {method.label for method in group.methods if method.runs[0].recipe.loop.max == 1}
    fixed = [pair for pair in group.results(task) if pair[1]["protocol"]["adaptive"] is None]
    for members in by_protocol(fixed):
        if len({result["protocol"]["loops"] for _, result in members}) > 1:
            curves = loop_curves(measure.key, members, plain)
            first = members[0][1]
            yield Plot(
                f"{task}-by-loops",
                f"{task_title(task, first)}: {measure.label} by loop count",
                line_plot(
                    curves, group.palette, xlabel="loops at inference (S)", ylabel=measure.label
                ),
                [protocol_note(first)],
            )
