"""Stored evaluations as results over seeds, and the tables and plots that are drawn from those."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np
import pandas as pd

from data_pipeline.stored import fingerprint
from pretrain.draws import Floats
from pretrain.evaluation.statistics import Mean, mean
from pretrain.evaluation.tasks import TASKS, Measure, Task, plugin_task
from pretrain.formats.results import Evaluation
from pretrain.report.comparisons import Difference, Method, difference_over_blocks
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.runs import ImportedModel
from pretrain.report.tables import Cell, Compound, Row, Table

# In these tasks another seed draws new samples. In the others it scores the same rows.
_FRESH_SAMPLES = ("generation", "markov", "moons")
_NOT_SHOWN = ("data_entropy", "layer_executions")
_ASSUMED = {"sampler": "ancestral", "temperature": 1}
_SEEDS_NOTE = "Means are over training and evaluation seeds."


@dataclass(frozen=True, eq=False)
class Result:
    """A result has a method's evaluations under one protocol: by training seed, all of a run's.

    Its `label` names the seeds if only some of the method's runs were evaluated so. `share` is the
    part of the budget that was spent on its models, where they are followed over training.
    """

    method: str
    label: str
    runs: Mapping[int, Sequence[Evaluation]]
    trained_loops: int = 1
    share: float | None = None

    @property
    def evaluations(self) -> list[Evaluation]:
        return [evaluation for own in self.runs.values() for evaluation in own]

    @property
    def first(self) -> Evaluation:
        return self.evaluations[0]

    @cached_property
    def protocol(self) -> str:
        """Describe what two results must share to stand in one table."""
        pairs = sorted(self.first.protocol.items())
        return ", ".join(f"{key} = {value}" for key, value in pairs if value is not None)

    @property
    def settings(self) -> dict[str, Any]:
        """Return the settings that had an effect. A sampler's own stand with its name."""
        settings = self.first.settings
        shown = settings.model_dump(exclude={"sampler_settings"})
        if own := [f"{key} = {value}" for key, value in settings.sampler_settings.items()]:
            shown["sampler"] = f"{settings.sampler} ({', '.join(own)})"
        if self.first.takes_steps is False:
            shown["steps"] = None
        if settings.top_p == 1:
            shown["top_p"] = None
        if settings.sampler not in (None, "top-k"):
            shown["top_k"] = None
        return shown

    def row_label(self, along: str = "") -> str:
        """Name every setting that a reader would not assume, but the one `along` the row."""
        parts = [self.label]
        loops = self.first.settings.loops
        if loops and along != "loops" and max(loops, self.trained_loops) > 1:
            parts.append(f"S = {loops}")
        for key, value in self.settings.items():
            if key not in ("loops", "draws", along) and value not in (None, _ASSUMED.get(key)):
                parts.append(f"{key} = {value}")
        return ", ".join(parts)

    def by_run(self, key: str) -> list[Mean]:
        return [_over_evaluation_seeds(own, key) for own in self.runs.values()]

    def figure(self, key: str) -> Mean:
        """Return the mean. Its error is over the runs, if there are several."""
        by_run = self.by_run(key)
        return by_run[0] if len(by_run) == 1 else mean([each.value for each in by_run])

    def cell(self, key: str) -> Cell:
        """Return a figure of any type. One that some seeds lack is not given as their mean."""
        values: list[Any] = [evaluation.figures.get(key) for evaluation in self.evaluations]
        if None in values:
            return None
        if key in self.first.errors:
            return self.figure(key)
        if isinstance(values[0], bool):
            return any(values)
        if isinstance(values[0], str) or len(set(values)) == 1:
            return values[0]
        # One evaluation on a busy machine can take ten times as long.
        return median(values) if key == "seconds" else self.figure(key).value

    def minus(self, other: "Result", *, are_same_runs: bool = False) -> Difference:
        """Compare two NLLs block by block. Those of the same runs are paired by seed too."""
        tokens = self.first.by_block("row_tokens")
        if not tokens or tokens != other.first.by_block("row_tokens"):
            return Difference(self.figure("nll").value - other.figure("nll").value, margin=None)
        if are_same_runs:
            gaps = self.block_nlls - other.block_nlls
            return difference_over_blocks(gaps, np.zeros_like(gaps), tokens)
        return difference_over_blocks(self.block_nlls, other.block_nlls, tokens)

    @property
    def block_nlls(self) -> Floats:
        """Return the summed NLLs [runs, blocks]."""
        by_run = [[each.by_block("row_nlls") for each in own] for own in self.runs.values()]
        return np.array([np.mean(own, axis=0) for own in by_run])


def _over_evaluation_seeds(evaluations: Sequence[Evaluation], key: str) -> Mean:
    """Where all seeds score the same rows, the rows' error stays."""
    errors: list[Any] = [evaluation.errors.get(key) for evaluation in evaluations]
    value, over_seeds = mean([evaluation.figures[key] for evaluation in evaluations])
    if over_seeds is None:
        return Mean(value, errors[0])
    if evaluations[0].task in _FRESH_SAMPLES or None in errors:
        return Mean(value, over_seeds)
    return Mean(value, max(over_seeds, fmean(errors)))


def final_results(
    methods: Iterable[Method], imported: Iterable[ImportedModel] = ()
) -> list[Result]:
    """Return the results of the methods' final models."""
    results: list[Result] = []
    for method in methods:
        by_seed = {run.recipe.seed: run.final_evaluations for run in method.runs}
        results += over_seeds(method.label, by_seed, method.first.recipe.loop.max)
    for model in imported:
        results += over_seeds(model.label, {0: model.evaluations}, model.loops)
    return results


def results_over_training(methods: Iterable[Method]) -> list[Result]:
    """Return the results of all models, in the tasks that have a milestone's."""
    results: list[Result] = []
    for method in methods:
        by_share = {run.recipe.seed: run.evaluations_by_share for run in method.begun}
        for share in sorted(set().union(*by_share.values())):
            by_seed = {seed: own.get(share, []) for seed, own in by_share.items()}
            results += over_seeds(method.label, by_seed, method.first.recipe.loop.max, share)
    followed = {result.first.task for result in results if result.share != 1}
    return [result for result in results if result.first.task in followed]


def over_seeds(
    method: str,
    by_seed: Mapping[int, Sequence[Evaluation]],
    trained_loops: int = 1,
    share: float | None = None,
) -> list[Result]:
    """Gather a method's evaluations that differ in their seeds alone, in the order of settings."""
    alike: dict[str, dict[int, list[Evaluation]]] = {}
    for seed, evaluations in sorted(by_seed.items()):
        # Two results of one evaluation seed are no independent draws, so the later one counts.
        for (key, _), each in {(_without_seed(e), e.seed): e for e in evaluations}.items():
            alike.setdefault(key, {}).setdefault(seed, []).append(each)
    results = []
    for runs in alike.values():
        # A result that only some runs have gets a label of its own, so that no line joins it.
        seeds = "" if runs.keys() == by_seed.keys() else f", seed {' + '.join(map(str, runs))}"
        results.append(Result(method, method + seeds, runs, trained_loops, share))

    def order(result: Result) -> list[Any]:
        return [result.label, *((value is None, value) for value in result.settings.values())]

    return sorted(results, key=order)


def _without_seed(evaluation: Evaluation) -> str:
    return fingerprint([evaluation.task, evaluation.protocol, evaluation.settings.model_dump()])


def by_protocol(results: Sequence[Result]) -> list[list[Result]]:
    protocols = dict.fromkeys(each.protocol for each in results)
    return [[each for each in results if each.protocol == protocol] for protocol in protocols]


def by_task(results: Sequence[Result]) -> Iterator[tuple[str, Task, list[Result]]]:
    """Yield each task that has results, ours first, with its name and those results."""
    for name in dict.fromkeys([*TASKS, *(each.first.task for each in results)]):
        if own := [each for each in results if each.first.task == name]:
            yield name, TASKS.get(name) or plugin_task(own[0].first.figures), own


def result_tables(name: str, results: list[Result], baseline: str | None = None) -> Iterator[Table]:
    """Yield every figure of one task, in a table for each protocol."""
    if name == "loops":
        for result in results:
            for seed, evaluations in result.runs.items():
                label = f"{result.method}, seed {seed}" if len(result.runs) > 1 else result.label
                yield from (table for each in evaluations for table in _loop_tables(label, each))
        return
    for alike in by_protocol(results):
        rows = list(map(_row, alike))
        notes = list(_notes(alike))
        if alike[0].first.task == "nll" and (reference := _reference(alike, baseline)):
            for row, result in zip(rows, alike, strict=True):
                if result is not reference:
                    gap = result.minus(reference, are_same_runs=result.label == reference.label)
                    row["minus baseline (paired)"] = gap.cell
            notes.append(
                f"The baseline is {reference.label} at S = {reference.first.settings.loops}. "
                "Brackets hold the same intervals as in the verdict."
            )
        yield Table(name, _title(alike[0]), rows, notes)


def _row(result: Result) -> Row:
    seeds = sorted({evaluation.seed for evaluation in result.evaluations})
    figures = [key for key in result.first.figures if key not in _NOT_SHOWN]
    row: Row = {
        "run": result.label or None,
        "share of the budget": result.share,
        **result.settings,
        "evaluated with seed": None if seeds == [0] else " + ".join(map(str, seeds)),
        **{key: result.cell(key) for key in figures},
        "seeds": len(result.runs) if len(result.runs) > 1 else None,
    }
    return {key.replace("_", " "): cell for key, cell in row.items()}


def _title(result: Result) -> str:
    first = result.first
    return f"{first.task} on {first.data}" if first.data else first.task


def _notes(results: Sequence[Result]) -> Iterator[str]:
    yield f"Protocol: {results[0].protocol}."
    figures = {key: value for result in results for key, value in result.first.figures.items()}
    if any(len(result.runs) > 1 for result in results):
        yield (
            "A row with several seeds has their mean, and its errors are over them. They leave "
            "out the noise of the rows and draws, which the seeds share."
        )
    if "answer_nll" in figures:
        yield (
            "The perplexity is the answers'. A diffusion model pays part of an answer's length "
            "in the filler, so compare models by nll, which has both."
        )
    if "trained_on_documents" in figures:
        yield "The documents that a model has trained on are left out."
    if "data_entropy" in figures:
        yield f"The data's entropy is {figures['data_entropy']:.2f}. Costs are for one sample."


def _reference(results: Sequence[Result], baseline: str | None) -> Result | None:
    """Return the baseline's result with the most seeds, nearest to its trained loop count."""

    def distance(result: Result) -> tuple[int, int, int]:
        settings = result.settings
        return -len(result.runs), abs(settings["loops"] - result.trained_loops), -settings["draws"]

    own = [each for each in results if each.method == baseline and not each.settings["adaptive"]]
    return min(own, key=distance, default=None)


def _loop_tables(label: str, evaluation: Evaluation) -> Iterator[Table]:
    """Yield what the task `loops` found in one run."""

    def cell(line: Mapping[str, Any], key: str) -> Cell:
        return Mean(line[key], line[f"{key}_stderr"]) if f"{key}_stderr" in line else line[key]

    def table(name: str, title: str, lines: Sequence[Mapping[str, Any]], *notes: str) -> Table:
        rows = [
            {key.replace("_", " "): cell(line, key) for key in line if "stderr" not in key}
            for line in lines
        ]
        return Table(name, f"{label}: {title}" if label else title, rows, notes)

    details = evaluation.details
    title = f"NLL gain of {evaluation.settings.loops} loops over one, by noise level"
    yield table("loops-by-time", title, details["by_time"])
    title = "share of masked queries' attention on other masks, by loop, at t = 0.5"
    yield table("loops-attention", title, details["by_loop"])
    if token := details["one_token"]:
        around = f"Context: {token['before']}[{token['token']}]{token['after']}"
        yield table("loops-token", "one token across loops", token["by_loop"], around)


def results_as_text(outcomes: Mapping[str, Mapping[str, Any]]) -> str:
    """Return what `pretrain eval` prints, from what each task returned."""
    tables: list[Table] = []
    for task, outcome in outcomes.items():
        found = map(Evaluation.of, outcome.get("results", [outcome]))
        tables += result_tables(task, [Result("", "", {0: [each]}) for each in found])
    return "\n\n".join(table.text() for table in tables if not table.cells.empty)


def measure_plots(
    results: list[Result], measure: Measure, palette: Sequence[str], *, over_training: bool = False
) -> Iterator[Plot]:
    """Plot one task's measure against the loops at inference, or else the training FLOPs."""
    for alike in by_protocol(results):
        lines: dict[tuple[str, str], dict[float, Mean]] = {}
        for result in (each for each in alike if each.cell(measure.key) is not None):
            if over_training:
                points = lines.setdefault((result.method, result.row_label()), {})
                points[result.figure("training_flops").value] = result.figure(measure.key)
            elif not result.settings["adaptive"]:
                points = lines.setdefault((result.method, result.row_label(along="loops")), {})
                points[result.settings["loops"]] = result.figure(measure.key)
        places = sorted(set().union(*lines.values()))
        if len(places) < 2:
            continue
        plain = {each.method for each in alike if each.trained_loops == 1 and not over_training}
        curves = []
        for (method, label), points in lines.items():
            if method in plain:
                # A network without loops is a level line.
                level = Mean(points[min(points)].value, None)
                points = {places[0]: level, places[-1]: level}
            x = sorted(points)
            curves.append(Curve(method, label, x, [points[at] for at in x], method in plain))
        kind = "over training" if over_training else "by loops"
        xlabel = "training FLOPs" if over_training else "loops at inference (S)"
        yield Plot(
            f"{alike[0].first.task}-{kind.replace(' ', '-')}",
            f"{_title(alike[0])}: {measure.label}, {kind}",
            line_plot(curves, palette, xlabel=xlabel, ylabel=measure.label),
            [f"Protocol: {alike[0].protocol}."],
        )


def paper_tables(task: str, results: list[Result], own_data: Container[str]) -> Iterator[Table]:
    """Yield one task's results in the papers' shapes: method by data, or by sampling steps."""
    notes = [_SEEDS_NOTE]
    if task == "nll":
        others = [
            each for each in results if each.first.protocol["data_fingerprint"] not in own_data
        ]
        notes.append("A diffusion model's perplexity is an upper bound.")
        if any("answer_nll" in result.first.figures for result in others):
            notes.append(
                "On prompted data it is the answers', without the filler, and is no bound."
            )
        cells = _with_average(_by_data(others), key_of=lambda _: "perplexity", scale=1)
        yield Table("zero-shot-by-corpus", "Zero-shot perplexity", cells, notes)
    elif task == "downstream":
        # A group's own score stands for its tasks.
        scored = [
            each for each in results if each.cell("acc") is not None and not each.cell("group")
        ]
        cells = _with_average(
            _by_data(scored),
            key_of=lambda result: "acc" if result.cell("acc_norm") is None else "acc_norm",
            scale=100,
        )
        notes.append("Accuracy is normalised by the answer's length where a task has that.")
        yield Table("downstream-by-task", "Downstream accuracy, in percent", cells, notes)
    elif task == "reconstruction":
        cells = _perplexities(_by_data(results), beside="bleu2")
        yield Table("reconstruction-by-corpus", "Reconstruction: perplexity / BLEU-2", cells, notes)
    elif task in TASKS and TASKS[task].has_frontier:
        for alike in by_protocol(results):
            steps = [result.settings["steps"] or math.inf for result in alike]
            grid = _pivot(alike, steps, along="steps").rename(columns=_steps_heading)
            cells = _perplexities(grid, beside="entropy")
            title = f"{task}: perplexity / entropy"
            yield Table(f"{task}-by-steps", title, cells, [*notes, *_notes(alike)])


def _steps_heading(steps: float) -> str:
    return "at its own pace" if steps == math.inf else f"{steps:.0f} steps"


def _pivot(results: Sequence[Result], columns: Sequence[Any], along: str = "") -> pd.DataFrame:
    """Lay results out by method and column. Of two in one cell, that with more draws stays."""
    labels = [result.row_label(along) for result in results]
    cells = pd.DataFrame({"method": labels, "column": columns, "result": results})
    cells = cells.drop_duplicates(["method", "column"], keep="last")
    grid = cells.pivot(index="method", columns="column", values="result")
    return grid.reindex(cells["method"].unique())


def _by_data(results: Sequence[Result]) -> pd.DataFrame:
    """Name the columns after the data. Results of another protocol get a column of their own."""
    protocols: dict[str | None, list[str]] = {}
    columns = []
    for result in results:
        seen = protocols.setdefault(result.first.data, [])
        if result.protocol not in seen:
            seen.append(result.protocol)
        number = seen.index(result.protocol) + 1
        columns.append(f"{result.first.data}" + (f" (protocol {number})" if number > 1 else ""))
    return _pivot(results, columns)


def _perplexities(grid: pd.DataFrame, beside: str) -> pd.DataFrame:
    def pair(result: Result) -> Compound:
        figures = {key: result.figure(key) for key in ("perplexity", beside)}
        value, stderr = figures["perplexity"]
        error = "" if stderr is None else f" ± {stderr:.1f}"
        mark = " (collapsed)" if result.cell("collapsed") else ""
        return Compound(f"{value:.1f}{error} / {figures[beside].value:.2f}{mark}", figures)

    return grid.map(pair, na_action="ignore").reset_index()


def _with_average(grid: pd.DataFrame, key_of: Callable[[Result], str], scale: float) -> list[Row]:
    """Only a full row has an average. Its error is over the seeds, or else of independent tasks."""
    rows = []
    for label, line in grid.iterrows():
        results = line.dropna()
        figures = {}
        for column, result in results.items():
            value, stderr = result.figure(key_of(result))
            figures[column] = Mean(scale * value, None if stderr is None else scale * stderr)
        row: Row = {"method": label, **dict.fromkeys(grid.columns), **figures}
        rows.append(row)
        if len(results) < len(line):
            continue
        by_seed = [[run.value for run in each.by_run(key_of(each))] for each in results]
        errors: list[Any] = [figure.stderr for figure in figures.values()]
        if len(by_seed[0]) > 1 and len(set(map(len, by_seed))) == 1:
            row["average"] = mean(scale * np.mean(by_seed, axis=0))
        else:
            error = None if None in errors else math.hypot(*errors) / len(errors)
            row["average"] = Mean(fmean(figure.value for figure in figures.values()), error)
    return rows
