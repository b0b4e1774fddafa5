"""What a report says about one group of runs, in the order of the page."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pretrain.evaluation.tasks import TASKS, tasks_of
from pretrain.experiments.sweep import Published
from pretrain.recipe.precedence import size_layer
from pretrain.report.by_loops import loop_plots
from pretrain.report.caveats import caveats_table, not_matched
from pretrain.report.equal_entropy import equal_entropy_table
from pretrain.report.few_steps import few_step_items
from pretrain.report.frontiers import open_questions
from pretrain.report.groups import Group
from pretrain.report.over_training import over_training
from pretrain.report.paper_tables import paper_tables
from pretrain.report.pictures import moons_plots, samples_table, sudoku_plots
from pretrain.report.plots import Plot
from pretrain.report.results import loop_tables, result_tables
from pretrain.report.runs import ImportedModel
from pretrain.report.search import search_table
from pretrain.report.tables import Cell, Table
from pretrain.report.training_results import (
    by_corpus_table,
    folders_table,
    health_plots,
    matched_table,
    nll_plot,
)
from pretrain.report.unfinished import standing_table
from pretrain.report.verdict import verdict_table

Item = Table | Plot


@dataclass(frozen=True)
class Section:
    title: str
    items: list[Item]
    folded: bool = False


def sections(
    group: Group, samples: int, published: Sequence[Published], *, device: str | None
) -> list[Section]:
    """Without the empty ones."""
    figures = _published_for(group, published)
    parts: dict[str, list[Item]] = {
        "Verdict": [verdict_table(group), caveats_table(group)],
        "Few steps": list(few_step_items(group)),
        "Training": [
            standing_table(group),
            *nll_plot(group),
            by_corpus_table(group),
        ],
        "Evaluations": list(_evaluations(group)),
        "Over training": [item for task in group.tasks for item in over_training(task, group)],
    }
    training_details: list[Item] = [folders_table(group)]
    if group.methods:
        training_details += [matched_table(group), search_table(group)]
    details: dict[str, list[Item]] = {
        "Training loss and gradient norm": list(health_plots(group)),
        "Runs, compute, loop counts and learning rates": training_details,
        "Samples": [samples_table(group, samples, device)] if samples else [],
        "Every evaluation, with its protocol": list(_evaluation_details(group)),
    }
    found = [
        Section(title, list(_shown(items, figures)), folded=title in details)
        for title, items in (parts | details).items()
    ]
    return [section for section in found if section.items]


def _published_for(group: Group, published: Sequence[Published]) -> list[Published]:
    run = group.baseline.runs[0]
    recipe = run.recipe
    fitting = [
        figures
        for figures in published
        if (figures.corpus, figures.size) == (run.corpora, recipe.size)
        and figures.flops in (None, recipe.budget.flops)
    ]
    if not fitting:
        return []
    size = size_layer(recipe.size, recipe.budget.convention)
    shape = size["model.layers"].value, size["model.width"].value
    return fitting if (recipe.model.layers, recipe.model.width) == shape else []


def _shown(items: Sequence[Item], published: Sequence[Published]) -> Iterator[Item]:
    """Without empty tables. Published figures follow the last table of the name that they give."""
    filled = [item for item in items if isinstance(item, Plot) or item.rows]
    last = {item.name: item for item in filled}
    for item in filled:
        yield item
        for figures in published:
            if last.get(figures.beside) is item:
                rows: list[dict[str, Cell]] = [
                    dict(zip(figures.columns, row, strict=True)) for row in figures.rows
                ]
                yield Table(f"{item.name}-published", f"Published: {figures.title}", rows)


def imported_items(models: Sequence[ImportedModel]) -> list[Item]:
    """For a report that has no run."""
    items: list[Item] = []
    for name, task in tasks_of(each for model in models for each in model.stored_results).items():
        results = [each for model in models for each in model.results(name)]
        items += paper_tables(name, results, own_data=())
        if task.has_table:
            items += result_tables(name, results)
    warning = Table("warnings", "Not ranked", [{"warning": "Imported", "why": not_matched(models)}])
    return list(_shown([warning, *items], published=()))


def _evaluations(group: Group) -> Iterator[Item]:
    for name, task in group.tasks.items():
        if name not in TASKS:
            yield from result_tables(name, group.results(name))
        yield from paper_tables(name, group.results(name), group.own_data)
        if task.has_frontier and group.methods:
            yield equal_entropy_table(group, name)
        if task.by_loops and task.measure is not None:
            yield from loop_plots(name, task.measure, group)


def _evaluation_details(group: Group) -> Iterator[Item]:
    baseline = group.baseline.label
    loops = group.baseline.runs[0].recipe.loop.max
    with_frontier = []
    for name, task in group.tasks.items():
        if task.has_table and name in TASKS:
            yield from result_tables(name, group.results(name, trials=True), (baseline, loops))
        if task.has_frontier:
            with_frontier += group.results(name)
    yield from open_questions(with_frontier, baseline, group.palette)
    yield from sudoku_plots(group.results("sudoku"))
    yield from moons_plots(group.results("moons"))
    for method in group.methods:
        for run in method.runs:
            label = method.label
            if len(method.runs) > 1:
                label += f", seed {run.recipe.seed}"
            for result in run.results("loops"):
                yield from loop_tables(label, result)
