"""Stored evaluation results as tables: one for each task and protocol."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from data_pipeline.manifest import fingerprint
from pretrain.evaluation.statistics import Mean, mean, mean_over_groups
from pretrain.report.seeds import Labelled, Result, error_key
from pretrain.report.tables import Cell, Table

Column = TypeVar("Column")

# The settings that a table compares. Results that differ in any other part of their protocol do not
# share a table.
_COMPARED = (
    "sampler",
    "sampler_settings",
    "steps",
    "loops",
    "adaptive",
    "temperature",
    "top_p",
    "top_k",
    "draws",
)
_ASSUMED: dict[str, list[Any]] = {"sampler": [None, "ancestral"], "temperature": [None, 1]}
_NOT_SHOWN = (
    "trained_loops",
    "task",
    "format_version",
    "weights_sha256",
    "data",
    "data_entropy",
    "layer_executions",
    "takes_steps",
)


def figure_of(result: Result, key: str, scale: float = 1) -> Mean:
    error = result.get(error_key(key))
    return Mean(scale * result[key], None if error is None else scale * error)


def cells_of(values: Mapping[str, Any]) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for key, value in values.items():
        error = error_key(key)
        if "stderr" not in key and key not in _NOT_SHOWN and not isinstance(value, dict | list):
            has_error = error in values and value is not None
            cells[key.replace("_", " ")] = Mean(value, values[error]) if has_error else value
    return cells


def settings_of(result: Result) -> dict[str, Cell]:
    """Those that had an effect. A sampler's own stand with its name."""
    protocol = result["protocol"]
    idle = {
        "top_k": protocol.get("sampler") not in (None, "top-k"),
        "steps": result.get("takes_steps") is False,
        "top_p": protocol.get("top_p") == 1,
        "sampler_settings": True,
    }
    shown = {key.replace("_", " "): protocol.get(key) for key in _COMPARED if not idle.get(key)}
    return shown | {"sampler": sampler_of(result)}


def sampler_of(result: Result) -> str | None:
    protocol = result["protocol"]
    own = [f"{key} = {value}" for key, value in protocol.get("sampler_settings", {}).items()]
    return f"{protocol['sampler']} ({', '.join(own)})" if own else protocol.get("sampler")


def steps_of(result: Result) -> int | None:
    """None for a sampler that sets its own pace."""
    return result["protocol"].get("steps") if result.get("takes_steps") else None


def share_text(share: float) -> str:
    return f"{100 * share:.4g}%"


def row_label(label: str, result: Result, along: Sequence[str] = ()) -> str:
    """With every setting that a reader would not assume, except those `along` the row."""
    protocol = result["protocol"]
    parts = [label]
    if "loops" in protocol and max(protocol["loops"], result.get("trained_loops", 1)) > 1:
        parts.append(f"S = {protocol['loops']}")
    for key, value in settings_of(result).items():
        if key not in ("loops", "draws", *along) and value not in _ASSUMED.get(key, [None]):
            parts.append(f"{key} = {value}")
    if "share" in result and "share" not in along:
        parts.append(f"at {share_text(result['share'])}")
    return ", ".join(parts)


def shared_protocol(result: Result) -> Result:
    return {key: value for key, value in result["protocol"].items() if key not in _COMPARED}


def by_protocol(results: Sequence[Labelled]) -> list[list[Labelled]]:
    sets: dict[str, list[Labelled]] = {}
    for label, result in results:
        sets.setdefault(fingerprint(shared_protocol(result)), []).append((label, result))
    return list(sets.values())


def by_run(members: Sequence[Labelled]) -> dict[str, list[Result]]:
    runs: dict[str, list[Result]] = {}
    for label, result in members:
        runs.setdefault(label, []).append(result)
    return runs


def as_evaluated(members: Sequence[Labelled], method: str) -> str:
    """The label of the method's results, which names seeds if only some were evaluated."""
    own = (label for label, _ in members if label == method or label.startswith(f"{method}, seed "))
    return min(own, key=len, default=method)


def told_apart(members: Sequence[Labelled], *along: str) -> list[Labelled]:
    """With longer labels where needed, so that results of one label differ only `along` these."""
    runs = by_run(members)
    relabelled = []
    for label, result in members:
        others = [settings_of(each) for each in runs[label]]
        differing = (
            f", {key} = {value}"
            for key, value in settings_of(result).items()
            if key not in along and any(other.get(key) != value for other in others)
        )
        relabelled.append((label + "".join(differing), result))
    return relabelled


def protocol_note(result: Result) -> str:
    pairs = (
        f"{key} = {value}" for key, value in shared_protocol(result).items() if value is not None
    )
    return f"Protocol: {', '.join(pairs)}."


def task_title(task: str, result: Result) -> str:
    return f"{task} on {result['data']}" if "data" in result else task


def _paired(row: Labelled, baseline: Labelled) -> Mean:
    """Both saw the same rows and noise, so the rows' spread mostly cancels.

    The seeds' spread does so only between two results of the same runs.
    """
    ours = row[1]["details"]
    theirs = baseline[1]["details"]
    blocks = ours["row_blocks"] or theirs["row_blocks"]
    if not blocks or ours["row_tokens"] != theirs["row_tokens"]:
        return Mean(row[1]["nll"] - baseline[1]["nll"], None)
    gaps = np.subtract(ours["row_nlls"], theirs["row_nlls"])
    gap, over_rows = mean_over_groups(gaps, ours["row_tokens"], blocks)
    nlls = [each["seed_nlls"] for each in (ours, theirs) if "seed_nlls" in each]
    if not nlls or over_rows is None:
        return Mean(gap, over_rows)
    if row[0] == baseline[0]:
        nlls = [np.subtract(*nlls)]
    return Mean(gap, math.hypot(over_rows, *(mean(each).stderr or 0 for each in nlls)))


def _reference(members: Sequence[Labelled], label: str, loops: int) -> Labelled | None:
    """The baseline's result nearest to its trained loop count, with the most draws."""

    def distance(result: Result) -> tuple[int, int]:
        return abs(result["protocol"]["loops"] - loops), -result["protocol"]["draws"]

    label = as_evaluated(members, label)
    own = by_run(members).get(label, [])
    fixed = [result for result in own if result["protocol"]["adaptive"] is None]
    return (label, min(fixed, key=distance)) if fixed else None


def table_order(result: Result) -> list[tuple[bool, Any]]:
    """A run's results go by their settings, with unset ones last."""
    protocol = result["protocol"] | {"sampler": sampler_of(result), "sampler_settings": None}
    values = [*(protocol.get(key) for key in _COMPARED), result.get("share")]
    return [(value is None, value) for value in values]


def in_table_order(members: Sequence[Labelled]) -> list[Labelled]:
    """Runs keep their order."""
    runs = by_run(members)
    return [(label, result) for label in runs for result in sorted(runs[label], key=table_order)]


def pivot(
    members: Sequence[Labelled], column: Callable[[Result], Column], *, along: Sequence[str] = ()
) -> dict[str, dict[Column, Result]]:
    """By row and column. Of results that differ only in their draws, the one with most counts."""
    rows: dict[str, dict[Column, Result]] = {}
    for label, result in in_table_order(members):
        rows.setdefault(row_label(label, result, along), {})[column(result)] = result
    return rows


def result_tables(
    task: str, results: Sequence[Labelled], baseline: tuple[str, int] | None = None
) -> Iterator[Table]:
    """`baseline` is the label and S_max of the run that NLL differences are taken from."""
    sets = by_protocol(results)
    for number, unsorted in enumerate(sets, 1):
        members = in_table_order(unsorted)
        reference = _reference(members, *baseline) if task == "nll" and baseline else None
        rows: list[dict[str, Cell]] = []
        for label, result in members:
            rows.append({"run": label or None, **settings_of(result), **cells_of(result)})
            if reference and result is not reference[1]:
                rows[-1]["minus baseline (paired)"] = _paired((label, result), reference)
        first = members[0][1]
        notes = [protocol_note(first)]
        if any("seeds" in result for _, result in members):
            notes.append(
                "A row with several seeds has their mean, and its errors are over them. They leave "
                "out the noise of the rows and draws, which the seeds share."
            )
        if reference:
            notes.append(
                f"The baseline is {reference[0]} at S = {reference[1]['protocol']['loops']}. A "
                "paired difference's error is over blocks of rows and any seeds."
            )
        if any("answer_nll" in result for _, result in members):
            notes.append(
                "The perplexity is the answers'. A diffusion model pays part of an answer's length "
                "in the filler, so compare models by nll, which has both."
            )
        if any("trained_on_documents" in result for _, result in members):
            notes.append("The documents that a model has trained on are left out.")
        if "data_entropy" in first:
            notes.append(
                f"The data's entropy is {first['data_entropy']:.2f}. Costs are for one sample."
            )
        name = f"{task}-{number}" if len(sets) > 1 else task
        yield Table(name, task_title(task, first), rows, notes)


def loop_tables(label: str, result: Result) -> Iterator[Table]:
    def table(name: str, title: str, rows: Sequence[Result], *notes: str) -> Table:
        return Table(name, f"{label}: {title}" if label else title, [*map(cells_of, rows)], notes)

    title = f"NLL gain of {result['protocol']['loops']} loops over one, by noise level"
    yield table("loops-by-time", title, result["by_time"], protocol_note(result))
    title = "share of masked queries' attention on other masks, by loop, at t = 0.5"
    yield table("loops-attention", title, result["by_loop"])
    if token := result["one_token"]:
        around = f"Context: {token['before']}[{token['token']}]{token['after']}"
        yield table("loops-token", "one token across loops", token["by_loop"], around)


def _by_source(results: Sequence[Result]) -> Table:
    """A mixture's folders, and then the mixture."""
    rows = [{"data": each["data"], **settings_of(each), **cells_of(each)} for each in results]
    return Table(
        "nll", "nll on each source, and on their mixture", rows, [protocol_note(results[-1])]
    )


def results_as_text(by_task: Mapping[str, Result]) -> str:
    """What `pretrain eval` prints."""
    tables: list[Table] = []
    for task, outcome in by_task.items():
        if task == "loops":
            tables += loop_tables("", outcome)
        elif task == "nll" and len({result["data"] for result in outcome["results"]}) > 1:
            tables.append(_by_source(outcome["results"]))
        else:
            tables += result_tables(task, [("", result) for result in outcome["results"]])
    return "\n\n".join(table.text() for table in tables if table.rows)
