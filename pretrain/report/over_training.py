"""The evaluations of milestones and checkpoints, against the compute behind them."""

from collections.abc import Iterator
from dataclasses import replace

from pretrain.report.groups import Group
from pretrain.report.paper_tables import paper_tables
from pretrain.report.plots import Curve, Plot, panel_plot
from pretrain.report.results import (
    by_protocol,
    figure_of,
    pivot,
    share_text,
)
from pretrain.report.tables import Cell, Table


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
        for label, own in pivot(alike, lambda result: result["share"], along=["share"]).items():
            figures = {share: figure_of(own[share], measure.key) for share in sorted(own)}
            flops = [float(own[share]["training_flops"]) for share in figures]
            panels[title].append(Curve.of(label, x=flops, y=list(figures.values())))
            cells = {share_text(share): figure for share, figure in figures.items()}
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
