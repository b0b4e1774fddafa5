"""The one table of evaluation tasks. The commands, sweeps and reports all read it.

A new task is a row here, and a function that takes a `Context`. It stores each result with
`context.keep`, and returns them all as {"results": [...]}. Its keyword-only parameters are the
settings of --task-set.

The functions are named as text, so that a command can check its arguments
before it spends seconds on importing torch.
"""

from collections.abc import Mapping, Sequence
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
    # The names of the flags that it reads, besides `FLAGS_OF_ALL`.
    flags: Sequence[str] = ()
    # The same, for one that gets all that the task needs from the network.
    prefetch: str | None = None
    # What the report follows over training.
    measure: Measure | None = None
    # Whether the report plots that against the loop count too.
    by_loops: bool = False
    # Whether its results have a perplexity and an entropy, for the tables that set them together.
    has_frontier: bool = False


FLAGS_OF_ALL = (
    *("loops", "adaptive", "count", "batch", "seed", "seeds", "milestones", "task_settings"),
    *("device", "dtype", "trust_code", "json"),
)
_HELD_OUT = ("overlong", "trained_on")
_DATA = ("data", *_HELD_OUT)
_SUITE = ("suite", "corpora", *_HELD_OUT)
_ORDER = ("sampler", "sampler_settings", "steps")
_SAMPLING = (*_ORDER, "temperatures", "top_p", "precision")

_PERPLEXITY = Measure("perplexity", "generative perplexity")

TASKS = {
    "nll": Task(
        function="nll:evaluate",
        flags=(*_DATA, "draws"),
        measure=Measure("nll", "NLL (nats a token)"),
        by_loops=True,
    ),
    # It stores one `nll` result for each corpus.
    "zero-shot": Task(
        function="nll:evaluate_zero_shot",
        flags=(*_SUITE, "draws"),
        prefetch="nll:prefetch_zero_shot",
    ),
    "few-step": Task(
        function="few_step:evaluate",
        flags=(*_DATA, *_ORDER, "draws"),
        measure=Measure("nll", "few-step NLL (nats a token)"),
    ),
    "generation": Task(
        function="generation:evaluate",
        flags=(*_DATA, *_SAMPLING, "judge"),
        prefetch="generation:prefetch_judge",
        measure=_PERPLEXITY,
        has_frontier=True,
    ),
    "reconstruction": Task(
        function="reconstruction:evaluate",
        flags=(*_DATA, *_SUITE, *_SAMPLING, "judge"),
        prefetch="reconstruction:prefetch",
        measure=Measure("bleu2", "BLEU-2"),
    ),
    "downstream": Task(
        function="downstream:evaluate",
        flags=(*_ORDER, "draws", "shots", "harness_tasks", "include_path"),
        prefetch="downstream:prefetch",
        measure=Measure("acc", "accuracy"),
    ),
    "gsm8k": Task(
        function="gsm8k:evaluate",
        flags=(*_SAMPLING, "questions", "run_generated_code"),
        prefetch="gsm8k:prefetch",
        measure=Measure("accuracy", "accuracy"),
    ),
    "sudoku": Task(
        function="toys:evaluate_sudoku",
        flags=(*_DATA, *_SAMPLING),
        measure=Measure("solved", "share of puzzles solved"),
        by_loops=True,
    ),
    "chains": Task(
        function="toys:evaluate_chains",
        flags=(*_DATA, *_SAMPLING),
        measure=Measure("accuracy", "share of values that are right"),
        by_loops=True,
    ),
    "moons": Task(
        function="toys:evaluate_moons",
        flags=(*_DATA, *_SAMPLING),
        measure=Measure("off_support", "share off the support"),
    ),
    "markov": Task(
        function="toys:evaluate_markov",
        flags=(*_DATA, *_SAMPLING),
        measure=_PERPLEXITY,
        has_frontier=True,
    ),
    "loops": Task(function="loops:evaluate", flags=_DATA),
}


def flags_read_by(names: Sequence[str], *, has_corpora: bool) -> set[str]:
    """Return the flags of these tasks. `reconstruction` reads either --data or --corpora."""
    read = set(FLAGS_OF_ALL)
    for name in names:
        unread = {"data" if has_corpora else "suite"} if name == "reconstruction" else set()
        read |= set(TASKS[name].flags) - unread
    return read


def plugin_task(figures: Mapping[str, Any]) -> Task:
    """Describe a plug-in's task from a result's figures, whose first number is its measure."""
    first = next((key for key, value in figures.items() if isinstance(value, float)), None)
    return Task(function="", measure=Measure(first, first.replace("_", " ")) if first else None)
