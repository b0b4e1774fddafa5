"""What running a plug-in's objective shows about it, for `check-recipe` and for the verdict."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from pretrain.draws import Draws, Floats
from pretrain.objectives.interface import Moment, Objective, TrainingTimes
from pretrain.objectives.stand_ins import plugin_facts
from pretrain.planning.plan import Plan
from pretrain.training.validation.known_likelihood import check_hidden_tokens, check_known_values


@contextmanager
def explained(objective: Objective) -> Iterator[None]:
    """A crash becomes a message, with the last line of the objective's own file that it passed."""
    try:
        yield
    except (UserError, OSError):
        raise
    except Exception as error:
        file = inspect.getsourcefile(type(objective))
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        place = f" at line {frames[-1].lineno} of {file}" if frames else ""
        cause = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{objective.kind} fails{place} with {type(error).__name__}: {cause}; check the "
            "types and shapes of what it returns"
        ) from None


def plugin_findings(plan: Plan) -> dict[str, Any]:
    """For the summary of a finished run. Nothing for a shipped objective."""
    objective = plan.recipe.objective
    facts = plugin_facts(objective)
    if facts is None:
        return {}
    findings: dict[str, Any] = {"ignores_times": _ignores_times(plan)}
    if facts.has_own_likelihood:
        findings["likelihood_problem"] = _likelihood_problem(objective)
    return findings


def _likelihood_problem(objective: Objective) -> str | None:
    try:
        with explained(objective):
            check_hidden_tokens(objective)
            check_known_values(objective)
    except UserError as error:
        return str(error)
    return None


def _ignores_times(plan: Plan) -> bool:
    """Whether it has `objective.times` from its base class, and yet draws times of its own."""
    objective = plan.recipe.objective
    if not isinstance(objective, TrainingTimes):
        return False
    asked = []

    def time_quantile(u: Floats) -> Floats:
        asked.append(u)
        return objective.time_quantile(u)

    watched = objective.model_copy(update={"time_quantile": time_quantile})
    rows = np.arange(plan.recipe.batch.size)[:2]
    draws = watched.training_draws(Draws(0, step=1, rows=rows, batch_size=plan.recipe.batch.size))
    batch = plan.training_rows().read(rows)
    for progress in (0.1, 0.5, 0.9):
        watched.example(batch, draws, Moment(progress, coin=0.5))
    return not asked
