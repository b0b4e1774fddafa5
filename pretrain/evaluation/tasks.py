"""The one table of evaluation tasks. The commands, sweeps and reports all read it.

A new task is a row here, and a function that takes a `Context`. It stores each result with
`context.keep`, and returns them all as {"results": [...]}. Its keyword-only parameters are the
settings of --task-set.

The functions are named as text, so that a command can check its arguments
before it spends seconds on importing torch.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Measure(NamedTuple):
    """A key of a task's results, and what an axis calls it."""

    key: str
    label: str


@dataclass(frozen=True, kw_only=True)
class Task:
    # As "module:function", within `pretrain.evaluation`.
    function: str
    # The same, for one that gets all that the task needs from the network.
    prefetch: str | None = None
    # Whether it stores results under its own name, each of which is one row of a table.
    has_table: bool = True
    # What the report follows over training.
    measure: Measure | None = None
    # Whether the report plots that against the loop count too.
    by_loops: bool = False
    # Whether its results have a perplexity and a cost, for the plots at equal inference cost.
    has_frontier: bool = False


_PERPLEXITY = Measure("perplexity", "generative perplexity")

TASKS = {
    "nll": Task(
        function="nll:evaluate", measure=Measure("nll", "NLL (nats a token)"), by_loops=True
    ),
    # It stores one `nll` result for each corpus.
    "zero-shot": Task(
        function="nll:evaluate_zero_shot", prefetch="nll:prefetch_zero_shot", has_table=False
    ),
    "few-step": Task(
        function="few_step:evaluate", measure=Measure("nll", "few-step NLL (nats a token)")
    ),
    "generation": Task(
        function="generation:evaluate",
        prefetch="generation:prefetch_judge",
        measure=_PERPLEXITY,
        has_frontier=True,
    ),
    "reconstruction": Task(
        function="reconstruction:evaluate",
        prefetch="reconstruction:prefetch",
        measure=Measure("bleu2", "BLEU-2"),
    ),
    "downstream": Task(
        function="downstream:evaluate",
        prefetch="downstream:prefetch",
        measure=Measure("acc", "accuracy"),
    ),
    "gsm8k": Task(
        function="gsm8k:evaluate",
        prefetch="gsm8k:prefetch",
        measure=Measure("accuracy", "accuracy"),
    ),
    "sudoku": Task(
        function="toys:evaluate_sudoku",
        measure=Measure("solved", "share of puzzles solved"),
        by_loops=True,
    ),
    "chains": Task(
        function="toys:evaluate_chains",
        measure=Measure("accuracy", "share of values that are right"),
        by_loops=True,
    ),
    "moons": Task(
        function="toys:evaluate_moons", measure=Measure("off_support", "share off the support")
    ),
    "markov": Task(function="toys:evaluate_markov", measure=_PERPLEXITY, has_frontier=True),
    "loops": Task(function="loops:evaluate", has_table=False),
}


def tasks_of(results: Iterable[Mapping[str, Any]]) -> dict[str, Task]:
    """Ours, and those of plug-ins among these results. A plug-in's first number is its measure."""
    tasks = dict(TASKS)
    for result in results:
        if result["task"] not in tasks:
            first = next((key for key, value in result.items() if isinstance(value, float)), None)
            measure = None if first is None else Measure(first, first.replace("_", " "))
            tasks[result["task"]] = Task(function="", measure=measure)
    return tasks
