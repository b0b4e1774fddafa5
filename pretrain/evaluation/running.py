"""Run tasks by name. One that fails does not stop the others."""

import logging
from collections.abc import Sequence
from functools import partial
from pkgutil import resolve_name

from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.processes import Failure
from pretrain.evaluation.tasks import TASKS

logger = logging.getLogger(__name__)


def run_tasks(context: Context, names: Sequence[str]) -> tuple[dict[str, Result], dict[str, str]]:
    """The results, and the error of each task or part of a task that failed."""
    results = {}
    errors = {}
    for name in dict.fromkeys(names):
        logger.info("evaluating %s", name)
        evaluate = resolve_name(f"pretrain.evaluation.{TASKS[name].function}")
        outcome = context.processes.attempt(partial(evaluate, context))
        if isinstance(outcome, Failure):
            errors[name] = outcome.text
            continue
        for part, text in outcome.pop("errors", {}).items():
            errors[f"{name} {part}"] = text
        results[name] = outcome
    return results, errors
