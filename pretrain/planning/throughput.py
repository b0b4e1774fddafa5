"""How fast a run will go: the bytes that a rank sends, and the rate that `pretrain bench` measured.

On a ring of N ranks, an all-gather or a reduce-scatter sends (N - 1) / N of its tensor from each
rank, and an all-reduce sends twice that.
"""

import json
import logging
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from data_pipeline.errors import UserError
from pretrain.network.transformer import shapes_only
from pretrain.planning.memory import block_matrix_elements
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import StepLayout
from pretrain.recipe.precedence import read_settings_text

logger = logging.getLogger(__name__)

_BYTES = {"float32": 4, "fp32": 4, "bfloat16": 2, "bf16": 2}
# DeepSpeed's defaults, in elements.
_PERSISTENCE_THRESHOLD = 100_000
_MAX_REUSE_DISTANCE = 10**9


def bytes_per_step(plan: Plan, layout: StepLayout, device_type: str) -> int:
    deepspeed, split = layout
    precision = deepspeed.precision(bf16_device=device_type == "cuda")
    weight_size = _BYTES[precision]
    weights = plan.parameters * weight_size
    gradient_size = _BYTES[deepspeed.content.get("communication_data_type", precision)]
    gradients = plan.parameters * gradient_size
    if deepspeed.sums_on_each_rank:
        # One all-reduce of the summed gradients, and one all-gather of the updated weights.
        sent = 2 * gradients + weights
    elif deepspeed.stage == 2:
        sent = split.accumulation * 2 * gradients + weights
    else:
        # gloo has no reduce-scatter of its own, and makes an all-reduce of it.
        reduced = 2 * gradients if device_type == "cpu" else gradients
        sent = split.accumulation * reduced + weight_size * _zero3_gathered(plan, layout)
        if plan.recipe.optimizer.kind == "muon":
            # A rank's float32 share of each matrix goes to its owner and back. Under the other
            # stages, all but a matrix or two lie on one rank already.
            sent += 2 * 4 * block_matrix_elements(plan) // split.ranks
    if _target_follows_each_step(plan):
        sent += 2 * weights
    return sent * (split.ranks - 1) // split.ranks


def _zero3_gathered(plan: Plan, layout: StepLayout) -> int:
    """Count the elements that ZeRO-3 gathers in a step.

    Small tensors stay whole, and are gathered once. The others are gathered for each forward
    pass, and again for the backward pass if too many elements are used in between.
    """
    zero = layout.deepspeed.content.get("zero_optimization", {})
    threshold = zero.get("stage3_param_persistence_threshold", _PERSISTENCE_THRESHOLD)
    reuse_distance = zero.get("stage3_max_reuse_distance", _MAX_REUSE_DISTANCE)
    sizes = [weight.numel() for weight in shapes_only(plan.network).parameters()]
    whole = sum(size for size in sizes if size <= threshold)
    sharded = sum(sizes) - whole
    # Between a weight's two uses, all later weights are used twice.
    released = max(0, sharded - int(reuse_distance) // 2)
    return whole + layout.split.accumulation * (sharded + released)


def _target_follows_each_step(plan: Plan) -> bool:
    """Each refresh of the replicated target is an all-reduce. A teacher is refreshed rarely."""
    objective = plan.recipe.objective
    return objective.uses_target and objective.target_decay(0.0, 0.0, plan.recipe.ema.target) < 1


class Measurement(BaseModel):
    """`flops_per_second` is of all ranks, in the FLOPs that a budget is charged."""

    recipe: str
    parameters: int
    convention: str
    device: str
    device_type: Literal["cpu", "cuda"]
    ranks: PositiveInt
    zero_stage: int
    micro_batch: int
    timed_accumulation: int
    flops_per_second: float = Field(gt=0, allow_inf_nan=False)


def read_measurement(path: Path, plan: Plan) -> Measurement:
    try:
        measured = Measurement.model_validate(json.loads(read_settings_text(path)))
    except (ValidationError, ValueError, RecursionError):
        raise UserError(f"{path} is not the output of `pretrain bench --json`; save that") from None
    if measured.convention != plan.recipe.budget.convention:
        raise UserError(
            f"{path} counts FLOPs under budget.convention = {measured.convention}; "
            "run `pretrain bench` with this run's flags"
        )
    return measured


def warn_of_differences(path: Path, measured: Measurement, plan: Plan, layout: StepLayout) -> None:
    split = layout.split
    pairs = {
        "recipe": (measured.recipe, plan.recipe.name),
        "parameters": (measured.parameters, plan.parameters),
        "ranks": (measured.ranks, split.ranks),
        "ZeRO stage": (measured.zero_stage, layout.deepspeed.stage),
        "batch.micro": (measured.micro_batch, split.micro),
        "micro-batches a step": (measured.timed_accumulation, split.accumulation),
    }
    if others := [f"{key} {was}, not {now}" for key, (was, now) in pairs.items() if was != now]:
        logger.warning("the hours are approximate: %s measured %s", path, "; ".join(others))
