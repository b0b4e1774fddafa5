"""The one table of evaluation tasks. The commands, sweeps and reports all read it.

A new task is a row here, and a function that takes a `Context`. It stores each result with
`context.keep`, and returns them all as {"results": [...]}.

The functions are named as text, so that a command can check its arguments
before it spends seconds on importing torch.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Measure(NamedTuple):
    """A key of a task's results, and what an axis calls it."""

    key: str
    label: str


@dataclass(frozen=True, kw_only=True)
class Task:
    # As "module:function", within `pretrain.evaluation`.
    function: str
    # Whether it stores results under its own name, each of which is one row of a table.
    has_table: bool = True
    # What the report plots against the loop count.
    by_loops: Measure | None = None
    # Whether its results have a perplexity and a cost, for the plots at equal inference cost.
    has_frontier: bool = False


TASKS = {
    "nll": Task(function="nll:evaluate", by_loops=Measure("nll", "NLL (nats a token)")),
    # It stores one `nll` result for each corpus.
    "zero-shot": Task(function="nll:evaluate_zero_shot", has_table=False),
    "generation": Task(function="generation:evaluate", has_frontier=True),
    "reconstruction": Task(function="reconstruction:evaluate"),
    "downstream": Task(function="downstream:evaluate"),
    "gsm8k": Task(function="gsm8k:evaluate"),
    "sudoku": Task(
        function="toys:evaluate_sudoku", by_loops=Measure("solved", "share of puzzles solved")
    ),
    "chains": Task(
        function="chains:evaluate", by_loops=Measure("accuracy", "share of values that are right")
    ),
    "moons": Task(function="toys:evaluate_moons"),
    "markov": Task(function="markov:evaluate", has_frontier=True),
    "loops": Task(function="loops:evaluate", has_table=False),
}
