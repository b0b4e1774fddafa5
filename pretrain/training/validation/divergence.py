"""Whether a run's loss has left its own past behind, and what its user can do then."""

import math
import shlex
from pathlib import Path

from data_pipeline.errors import UserError
from pretrain.formats.checkpoint import Ledger, LossTrend, committed, readable_indices
from pretrain.formats.run_folder import RunFolder
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import is_plugin
from pretrain.planning.plan import Plan

# The loss is averaged over about this many steps.
_SMOOTHING_STEPS = 20
# A loss is far above the lowest average if it is both this multiple, and this many nats more.
_FAR_RATIO = 2.0
_FAR_NATS = 2.0
# A checkpoint is healthy while the average has gone under this share of the way there.
_HEALTHY_SHARE = 1 / 4
# Spikes pass, and take longer to in a long run. So the patience is a share of the steps.
_PATIENCE_SHARE = 0.02
_LEAST_PATIENCE = 10
_MOST_PATIENCE = 500
# fp16 starts by skipping steps until its loss scale has come down.
_FP16_SEARCH_STEPS = 32


def followed(trend: LossTrend, loss: float, plan: Plan) -> LossTrend:
    """The trend after one more step, whose loss is finite."""
    steps = trend.steps + 1
    average = trend.average + (loss - trend.average) / min(steps, _SMOOTHING_STEPS)
    # An average of few steps is noisy, and must not set the bar for the whole run.
    is_settling = steps <= _SMOOTHING_STEPS and trend.is_healthy
    lowest = average if steps == 1 else min(trend.lowest, average)
    far = max(_FAR_RATIO * lowest, lowest + _FAR_NATS)
    is_near = average <= lowest + _HEALTHY_SHARE * (far - lowest)
    if plan.recipe.objective.has_schedule:
        # A schedule may make the task harder, up to about the loss of a blind guess.
        far = max(far, math.log(plan.network.vocab) + _FAR_NATS)
    # One good step among bad ones does not start the count anew.
    steps_far_above = max(0, trend.steps_far_above + (1 if loss > far else -1))
    is_healthy = is_near and not steps_far_above
    return LossTrend(
        steps=steps,
        average=average,
        lowest=average if is_settling and is_healthy else lowest,
        steps_far_above=steps_far_above,
        is_healthy=is_healthy,
    )


def has_diverged(trend: LossTrend, plan: Plan) -> bool:
    patience = min(max(_PATIENCE_SHARE * plan.last.number, _LEAST_PATIENCE), _MOST_PATIENCE)
    return trend.steps_far_above >= patience


def symptom_of(ledger: Ledger, plan: Plan, precision: str) -> str | None:
    """Why the run should give up, if it should."""
    allowance = _FP16_SEARCH_STEPS if precision == "float16" else 0
    if ledger.skipped_in_a_row >= plan.recipe.engine.max_skipped_steps + allowance:
        return (
            f"{ledger.skipped_in_a_row} steps in a row, up to step {ledger.step}, had a loss or "
            "gradient that is not finite"
        )
    if has_diverged(ledger.loss_trend, plan):
        return (
            f"its loss was down to {ledger.loss_trend.lowest:.3g}, and has stayed far above that, "
            f"at about {ledger.loss_trend.average:.3g} by step {ledger.step}"
        )
    return None


def diverged(symptom: str, plan: Plan, folder: RunFolder) -> UserError:
    """With the command that goes on from the last healthy checkpoint."""
    recipe = plan.recipe
    lower_rate = f"optimizer.lr={recipe.optimizer.lr / 3:.3g}"
    out = f"{folder.path}-again"
    checkpoint = _last_healthy(plan, folder)
    if checkpoint is None or isinstance(recipe.objective, Distillation):
        command = ["--recipe", str(folder.recipe_file)]
        advice = "Start again with a lower rate, or a longer optimizer.warmup"
    else:
        command = ["--set", f"continue_from={checkpoint}"]
        if is_plugin(recipe.objective.kind) or plan.parent is not None:
            command += ["--recipe", str(folder.recipe_file)]
        advice = "Go on from the last healthy checkpoint, with a lower rate"
    line = shlex.join(["pretrain", "train", *command, "--set", lower_rate, "--out", out])
    return UserError(f"the run has diverged: {symptom}. {advice}:\n  {line}")


def _last_healthy(plan: Plan, folder: RunFolder) -> Path | None:
    parents = [Path(plan.parent.checkpoint)] if plan.parent else []
    candidates = readable_indices([*committed(folder.checkpoints), *parents])
    return next((path for path, index in candidates if index.ledger.is_healthy), None)
