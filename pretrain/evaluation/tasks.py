"""The tasks by name. One that fails does not stop the others."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from pretrain.evaluation import (
    downstream,
    generation,
    gsm8k,
    loops,
    markov,
    nll,
    reconstruction,
    toys,
)
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.processes import Failure

logger = logging.getLogger(__name__)

TASKS: dict[str, Callable[[Context], Result]] = {
    "nll": nll.evaluate,
    "zero-shot": nll.evaluate_zero_shot,
    "generation": generation.evaluate,
    "reconstruction": reconstruction.evaluate,
    "downstream": downstream.evaluate,
    "gsm8k": gsm8k.evaluate,
    "sudoku": toys.evaluate_sudoku,
    "moons": toys.evaluate_moons,
    "markov": markov.evaluate,
    "loops": loops.evaluate,
}


def run_tasks(context: Context, names: Sequence[str]) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and the error of each task or part of a task that failed."""
    results, errors = {}, {}
    for name in dict.fromkeys(names):
        logger.info("evaluating %s", name)
        outcome = context.processes.attempt(partial(TASKS[name], context))
        if isinstance(outcome, Failure):
            errors[name] = outcome.text
            continue
        for part, text in outcome.pop("errors", {}).items():
            errors[f"{name} {part}"] = text
        results[name] = outcome
    return results, errors
