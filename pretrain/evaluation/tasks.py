"""The tasks by name. One that fails does not stop the others."""

import logging
from collections.abc import Callable, Sequence

from data_pipeline.errors import UserError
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
        try:
            results[name] = TASKS[name](context)
        except UserError as error:
            errors[name] = str(error)
        except Exception as error:
            logger.warning("%s crashed", name, exc_info=True)
            errors[name] = f"{type(error).__name__}: {error}"
        else:
            errors |= {
                f"{name} {part}": text for part, text in results[name].pop("errors", {}).items()
            }
    return results, errors
