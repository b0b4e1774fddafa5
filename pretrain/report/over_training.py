"""The evaluations of milestones and checkpoints, against the compute behind them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from pretrain.evaluation.tasks import Measure
from pretrain.report.groups import Group
from pretrain.report.paper_tables import figure_of, paper_tables
from pretrain.report.plots import Curve, Plot, panel_plot
from pretrain.report.results import by_protocol, in_table_order, row_label, share_text
from pretrain.report.seeds import Labelled, Result
from pretrain.report.tables import Cell, Table


def _series(members: Sequence[Labelled]) -> dict[str, dict[float, Result]]:
    """By label and share of the budget."""
    series: dict[str, dict[float, Result]] = {}
    for label, result in in_table_order(members):
        series.setdefault(row_label(label, result, along=["share"]), {})[result["share"]] = result
    return {label: dict(sorted(own.items())) for label, own in series.items()}


def _curve(label: str, results: Sequence[Result], measure: Measure) -> Curve:
    figures = [figure_of(result, measure.key) for result in results]
    return Curve(
        label,
        x=[float(result["training_flops"]) for result in results],
        y=[figure.value for figure in figures],
        errors=[figure.stderr or 0.0 for figure in figures],
    )


def over_training(task: str, group: Group) -> Iterator[Table | Plot]:
    members = group.results_over_training(task)
    for table in paper_tables(task, members, group.own_data):
        if all(str(row["method"]).endswith(f"at {share_text(1)}") for row in table.rows):
            continue
        yield replace(
            table, name=f"{table.name}-over-training", title=f"{table.title}, over training"
        )
    measure = group.tasks[task].measure
    measured = [pair for pair in members if measure and pair[1].get(measure.key) is not None]
    if measure is None or not measured:
        return
    shares = sorted({result["share"] for _, result in measured})
    blanks: dict[str, Cell] = dict.fromkeys(map(share_text, shares), "")
    panels: dict[str, list[Curve]] = {}
    rows: list[dict[str, Cell]] = []
    for number, alike in enumerate(by_protocol(measured), 1):
        title = alike[0][1].get("data", task)
        if title in panels:
            title += f" (protocol {number})"
        panels[title] = []
        for label, own in _series(alike).items():
            panels[title].append(_curve(label, list(own.values()), measure))
            cells = {share_text(share): figure_of(own[share], measure.key) for share in own}
            rows.append({"method": label, "on": title, **blanks, **cells})
    name = f"{task}-over-training"
    title = f"The task {task} over training"
    png = panel_plot(panels, group.palette, xlabel="training FLOPs", ylabel=measure.label)
    note = "These are from `pretrain eval`, whose rows and draws are not validation's."
    notes = [
        "The columns are shares of the budget. Each protocol, such as a --count, has its own rows."
    ]
    yield Plot(name, title, png, [note])
    yield Table(name, f"The same as a table: {measure.label}", rows, notes)
