"""Evaluations in the papers' shapes: method by task, and method by sampling steps."""

import math
from collections.abc import Callable, Container, Iterator, Sequence

import numpy as np

from data_pipeline.manifest import fingerprint
from pretrain.evaluation.statistics import Mean, mean
from pretrain.evaluation.tasks import TASKS
from pretrain.report.results import (
    by_protocol,
    figure_of,
    pivot,
    protocol_note,
    shared_protocol,
    steps_of,
)
from pretrain.report.seeds import Labelled, Result
from pretrain.report.tables import Cell, Compound, Table

_SEEDS_NOTE = "Means are over training and evaluation seeds."


def _pair(result: Result, first: str, second: str) -> Compound:
    """As "perplexity / entropy"."""
    one = figure_of(result, first)
    other = figure_of(result, second)
    error = "" if one.stderr is None else f" ± {one.stderr:.1f}"
    mark = " (collapsed)" if result["collapsed"] else ""
    return Compound(
        f"{one.value:.1f}{error} / {other.value:.2f}{mark}", {first: one, second: other}
    )


def _data_columns(members: Sequence[Labelled]) -> Callable[[Result], str]:
    """Named after the data. Results of another protocol get a column of their own."""

    def key(result: Result) -> str:
        return fingerprint([result["data"], shared_protocol(result) | {"seed": None}])

    names: dict[str, str] = {}
    seen: list[str] = []
    for _, result in members:
        if key(result) not in names:
            seen.append(result["data"])
            count = seen.count(result["data"])
            names[key(result)] = result["data"] + (f" (protocol {count})" if count > 1 else "")
    return lambda result: names[key(result)]


def _average(results: Sequence[Result], key_of: Callable[[Result], str], scale: float) -> Mean:
    """Its error is over the seeds if all tasks have as many, or else of independent tasks."""
    by_seed = [result.get("by_seed", {}).get(key_of(result), []) for result in results]
    if by_seed[0] and len(set(map(len, by_seed))) == 1:
        return mean(scale * np.mean(by_seed, axis=0))
    figures = [figure_of(result, key_of(result), scale) for result in results]
    errors = [figure.stderr for figure in figures if figure.stderr is not None]
    error = math.hypot(*errors) / len(figures) if len(errors) == len(figures) else None
    return Mean(float(np.mean([figure.value for figure in figures])), error)


def _by_task(
    members: Sequence[Labelled], key_of: Callable[[Result], str], scale: float = 1
) -> list[dict[str, Cell]]:
    column = _data_columns(members)
    columns = sorted({column(result) for _, result in members})
    rows = []
    for label, results in pivot(members, column).items():
        row: dict[str, Cell] = {"method": label}
        for name in columns:
            result = results.get(name)
            row[name] = "" if result is None else figure_of(result, key_of(result), scale)
        complete = len(results) == len(columns)
        row["average"] = _average(list(results.values()), key_of, scale) if complete else ""
        rows.append(row)
    return rows


def _zero_shot(members: Sequence[Labelled], own_data: Container[str]) -> Iterator[Table]:
    others = [pair for pair in members if pair[1]["protocol"]["data_fingerprint"] not in own_data]
    rows = _by_task(others, key_of=lambda _: "perplexity")
    notes = ["A diffusion model's perplexity is an upper bound.", _SEEDS_NOTE]
    if any("answer_nll" in result for _, result in others):
        notes.append("On prompted data it is the answers', without the filler, and is no bound.")
    yield Table("zero-shot-by-corpus", "Zero-shot perplexity", rows, notes)


def _downstream(members: Sequence[Labelled], own_data: Container[str]) -> Iterator[Table]:
    # A group's own score stands for its tasks.
    ungrouped = [pair for pair in members if not pair[1].get("group")]
    scored = [pair for pair in ungrouped if pair[1].get("acc") is not None]
    rows = _by_task(
        scored, lambda result: "acc" if result.get("acc_norm") is None else "acc_norm", scale=100
    )
    notes = ["Accuracy is normalised by the answer's length where a task has that.", _SEEDS_NOTE]
    yield Table("downstream-by-task", "Downstream accuracy, in percent", rows, notes)


def _reconstruction(members: Sequence[Labelled], own_data: Container[str]) -> Iterator[Table]:
    rows: list[dict[str, Cell]] = [
        {"method": label} | {name: _pair(each, "perplexity", "bleu2") for name, each in own.items()}
        for label, own in pivot(members, _data_columns(members)).items()
    ]
    title = "Reconstruction: perplexity / BLEU-2"
    yield Table("reconstruction-by-corpus", title, rows, [_SEEDS_NOTE])


def _steps_column(result: Result) -> str:
    steps = steps_of(result)
    return "at its own pace" if steps is None else f"{steps} steps"


def _by_steps(task: str, members: Sequence[Labelled]) -> Iterator[Table]:
    for alike in by_protocol(members):
        in_order = sorted((result for _, result in alike), key=lambda r: steps_of(r) or math.inf)
        blanks: dict[str, Cell] = dict.fromkeys(map(_steps_column, in_order), "")
        rows: list[dict[str, Cell]] = []
        for label, own in pivot(alike, _steps_column, along=["steps"]).items():
            cells = {name: _pair(each, "perplexity", "entropy") for name, each in own.items()}
            rows.append({"method": label, **blanks, **cells})
        first = alike[0][1]
        notes = [
            f"The data's entropy is {first['data_entropy']:.2f}. {_SEEDS_NOTE}",
            protocol_note(first),
        ]
        yield Table(f"{task}-by-steps", f"{task}: perplexity / entropy", rows, notes)


_BY_DATA = {"nll": _zero_shot, "downstream": _downstream, "reconstruction": _reconstruction}


def paper_tables(
    task: str, members: Sequence[Labelled], own_data: Container[str]
) -> Iterator[Table]:
    if task in _BY_DATA:
        yield from _BY_DATA[task](members, own_data)
    elif task in TASKS and TASKS[task].has_frontier:
        yield from _by_steps(task, members)
