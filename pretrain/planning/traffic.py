"""The bytes that one rank sends in a step, from the collectives that DeepSpeed makes.

On a ring of N ranks, an all-gather or a reduce-scatter sends (N - 1) / N of its tensor from each
rank, and an all-reduce sends twice that.
"""

from pretrain.network.transformer import shapes_only
from pretrain.planning.memory import block_matrix_elements
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import StepLayout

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
    """The elements that ZeRO-3 gathers in a step.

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
