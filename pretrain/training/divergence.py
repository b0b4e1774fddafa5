"""Whether a run's loss has left its own past behind, and what its user can do then."""

import math
import shlex
from pathlib import Path

from data_pipeline.errors import UserError
from pretrain.formats.checkpoint import LossTrend, readable_indices
from pretrain.formats.run_folder import RunFolder, committed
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
# A mixture or a small batch makes single steps noisy. The average then wanders, and the lowest is a
# lucky one, so only a rise of this many standard errors counts.
_STANDARD_ERRORS = 8
_VARIANCE_STEPS = 200
# Held-out rows confirm a divergence if their NLL has risen by this many nats, or if it has risen
# at all, and is far above the lowest loss and over this share of the unigram model's.
_CONFIRMING_NATS = 1.0
_UNIGRAM_SHARE = 0.9
# Spikes pass, and take longer to in a long run. So the patience is a share of the steps.
_PATIENCE_SHARE = 0.02
_LEAST_PATIENCE = 10
_MOST_PATIENCE = 500


class DivergedError(UserError):
    """The run has given up. Its summary says so under the key `diverged`."""


def _far_above(lowest: float) -> float:
    return max(_FAR_RATIO * lowest, lowest + _FAR_NATS)


def followed(trend: LossTrend, loss: float, plan: Plan) -> LossTrend:
    """Return the trend after one more step, whose loss is finite."""
    steps = trend.steps + 1
    average = trend.average + (loss - trend.average) / min(steps, _SMOOTHING_STEPS)
    # An average of few steps is noisy, and must not set the bar for the whole run.
    is_settling = steps <= _SMOOTHING_STEPS and trend.is_healthy
    lowest = average if steps == 1 else min(trend.lowest, average)
    far = _far_above(lowest)
    noise = _STANDARD_ERRORS * math.sqrt(trend.variance / (2 * _SMOOTHING_STEPS - 1))
    is_near = average <= lowest + max(_HEALTHY_SHARE * (far - lowest), noise)
    variance = trend.variance
    # The first steps may be alike by chance, and then every other one would look like a rise.
    if (is_near or steps <= _SMOOTHING_STEPS) and trend.last is not None:
        # From the differences of neighbouring steps, which a rise of the level hardly enters.
        difference = min(abs(loss - trend.last), far + noise)
        variance += (difference**2 / 2 - variance) / min(steps, _VARIANCE_STEPS)
    if plan.recipe.objective.has_schedule:
        # A schedule may make the task harder, up to about the loss of a blind guess.
        far = max(far, math.log(plan.network.vocab) + _FAR_NATS)
    stands_out = loss > lowest + _STANDARD_ERRORS * math.sqrt(trend.variance)
    is_far = loss > far and (stands_out or average > lowest + noise)
    # One good step among bad ones does not start the count anew.
    steps_far_above = max(0, trend.steps_far_above + (1 if is_far else -1))
    is_healthy = is_near and not steps_far_above
    return LossTrend(
        steps=steps,
        average=average,
        lowest=average if is_settling and is_healthy else lowest,
        steps_far_above=steps_far_above,
        is_healthy=is_healthy,
        last=loss,
        variance=variance,
        held_out_nll=trend.held_out_nll,
    )


def validated(trend: LossTrend, nll: float) -> LossTrend:
    """Return the trend after a validation. One during a rise does not move the bar up."""
    is_lower = trend.held_out_nll is not None and nll < trend.held_out_nll
    if math.isfinite(nll) and (trend.is_healthy or is_lower):
        return trend.model_copy(update={"held_out_nll": nll})
    return trend


def is_confirmed(trend: LossTrend, *, nll: float, unigram_nll: float) -> bool:
    """Say whether the latest weights' held-out `nll` bears out what the training loss shows."""
    limit = max(_far_above(trend.lowest), _UNIGRAM_SHARE * unigram_nll)
    if trend.held_out_nll is not None:
        limit = min(max(limit, trend.held_out_nll), trend.held_out_nll + _CONFIRMING_NATS)
    return not nll <= limit


def after_false_alarm(trend: LossTrend) -> LossTrend:
    """Return the trend with the present level of the loss as the usual one."""
    calm = {"lowest": trend.average, "steps_far_above": 0, "is_healthy": True}
    return trend.model_copy(update=calm)


def has_stayed_far_above(trend: LossTrend, plan: Plan) -> bool:
    patience = min(max(_PATIENCE_SHARE * plan.last.number, _LEAST_PATIENCE), _MOST_PATIENCE)
    return trend.steps_far_above >= patience


def diverged(symptom: str, plan: Plan, folder: RunFolder) -> DivergedError:
    """Return the error, with the command that goes on from the last healthy checkpoint."""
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
    return DivergedError(f"the run has diverged: {symptom}. {advice}:\n  {line}")


def _last_healthy(plan: Plan, folder: RunFolder) -> Path | None:
    parents = [Path(plan.parent.checkpoint)] if plan.parent else []
    candidates = readable_indices([*committed(folder.checkpoints), *parents])
    return next((path for path, index in candidates if index.ledger.is_healthy), None)
