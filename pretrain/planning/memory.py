"""An estimate of one rank's peak memory, from the sizes of the tensors that a step holds."""

from pretrain.network.doubled_row import MOST_KEPT_STRETCHES, stretches
from pretrain.network.vocabulary_head import longest_chunk
from pretrain.planning.plan import Plan
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile, bucket_elements

# What the process holds before any tensor: Python and torch, or a CUDA context and NCCL.
_RUNTIME_BYTES = {"cpu": 0.5e9, "cuda": 2e9}
_ZERO3_LIVE_PARAMETERS = 10**9
_LOGIT_COPIES_WITH_TARGET = 6


def activation_bytes(plan: Plan, precision: str, device: str, *, folded: bool = False) -> int:
    """Count what one layer execution keeps for the backward pass, for one token."""
    network = plan.network
    size = 4 if precision == "float32" else 2
    d = network.width
    shape = network.layer_shape
    if layer := network.module("layer"):
        return layer.kept_bytes * size // 4
    queries, keys, values = shape.matrices.qkv.outputs
    # Each of the two branches keeps its float32 input, and the matmul's copy of its norm.
    kept = 2 * (4 + size) * d
    if shape.keeps("attention"):
        # Turned queries and keys, attention's output, and the projection that the values are in.
        kept += size * (queries + keys + queries + (queries + keys + values))
    if shape.keeps("mlp"):
        # Each branch of the MLP, before and after its activation or product.
        kept += 2 * size * sum(shape.matrices.up.outputs)
    kept += sum(module.kept_bytes for module in shape.modules) * size // 4
    if network.modulated and not folded:
        # A gate keeps its branch's output, and a scale for each row keeps the plain norm.
        kept += 2 * size * d
        if network.time_conditioning:
            kept += 2 * 4 * d
    elif shape.kind.norm == "rms" and device == "cpu" and not folded:
        kept += 2 * 4 * d
    if network.qk_norm:
        # Each of the two norms keeps its float32 result before the gain.
        kept += 4 * (queries + keys)
    if network.pattern.most_halves > 1:
        count = len(stretches(network.length, network.pattern.noisy_length))
        if count <= MOST_KEPT_STRETCHES:
            # Each stretch of queries has a copy of the keys and values that it sees.
            kept += size * (keys + values) * (count + 2) // 2
            kept += size * network.length * (network.document_edge is not None)
    elif network.document_edge is not None:
        # Attention keeps each row's own mask, in its own type.
        kept += size * network.length
    if network.dropout:
        kept += 2 * (size if device == "cpu" else 1) * d
    return kept


def loop_bytes(plan: Plan) -> int:
    """Count what a loop keeps besides its layers, for one token: its norm's and gate's inputs."""
    network = plan.network
    own = 4 * network.width * (network.loop_norm + network.loop_gate)
    return own + _foreign_bytes(plan, "loop")


def _foreign_bytes(plan: Plan, *places: str) -> int:
    return sum(module.kept_bytes for module in plan.network.modules if module.place in places)


def block_matrix_elements(plan: Plan) -> int:
    return plan.network.layers * plan.network.layer_shape.elements


def _folded_elements(plan: Plan) -> int:
    """Count the weights that folding copies. Only gates change the outgoing matrices."""
    network = plan.network
    matrices = network.layer_shape.matrices
    folded = matrices if network.modulated else (matrices.qkv, matrices.up)
    return network.layers * sum(matrix.elements for matrix in folded)


def update_bytes(plan: Plan, deepspeed: DeepSpeedFile, ranks: int, precision: str) -> int:
    """Count what the end of a step holds in place of the activations."""
    muon = 0
    if plan.recipe.optimizer.kind == "muon":
        # The direction, what a rank sends and receives, and the matrices that it owns.
        muon = 4 * 4 * block_matrix_elements(plan) // ranks
    if not deepspeed.sums_on_each_rank:
        return muon
    count = plan.parameters
    size = 4 if precision == "float32" else 2
    share = count // ranks
    reducing = size * (count + bucket_elements(count) + share)
    updating = (size + 4) * share + muon
    # The float32 sums are gone by ZeRO's turn.
    return max(0, max(reducing, updating) - 4 * count)


def estimate_memory(
    plan: Plan,
    deepspeed: DeepSpeedFile,
    split: BatchSplit,
    device: str = "cuda",
    loops: int | None = None,
) -> dict[str, int]:
    """Return bytes by purpose, by default at the most loops. Offloading is not counted off."""
    recipe = plan.recipe
    network = plan.network
    count = plan.parameters
    precision = deepspeed.precision(bf16_device=device == "cuda")
    size = 4 if precision == "float32" else 2
    share = count // split.ranks
    stage = deepspeed.stage

    tokens = split.micro * recipe.model.length
    sums_here = deepspeed.sums_on_each_rank
    folded = sums_here and network.can_fold
    per_layer = activation_bytes(plan, precision, device, folded=folded)
    loops = loops or recipe.loop.deepest
    executions = network.executions(loops)
    places = network.pattern.most_halves * tokens
    if recipe.engine.activation_checkpointing:
        activations = places * (4 * network.width * executions + 2 * per_layer)
    else:
        activations = places * per_layer * (executions + 1)
    activations += places * (loops * loop_bytes(plan) + _foreign_bytes(plan, "input", "head"))
    chunk = min(tokens, longest_chunk(device, network.vocab))
    logit_copies = recipe.objective.noise_kind.logit_copies
    if recipe.objective.uses_target:
        logit_copies = max(logit_copies, _LOGIT_COPIES_WITH_TARGET)
    loss = 4 * network.vocab * (chunk * logit_copies + network.width)

    weights = count + _folded_elements(plan) * folded
    if stage == 3:
        # Compiled blocks, a GPU's default, keep their gathered weights for the backward pass.
        weights = share + (count if device == "cuda" else min(count, _ZERO3_LIVE_PARAMETERS))
    if sums_here:
        gradients = 4 * count
    else:
        # ZeRO keeps the sum of its share, and the step flattens that into a second tensor.
        gradients = 8 * share + size * bucket_elements(count)
        if stage == 1:
            gradients += size * count
    averages = 4 * share
    if recipe.objective.uses_target:
        averages += 4 * share + size * count
    parts = {
        "weights": size * weights,
        "gradients": gradients,
        "optimizer": 12 * share,
        "averages": averages,
        # Validation's copy of the network, and the update's tensors, never meet activations.
        # Nor does that copy meet a rank's own sums, which are larger.
        "activations": max(
            activations + loss,
            0 if sums_here else size * count,
            update_bytes(plan, deepspeed, split.ranks, precision),
        ),
        "runtime": _RUNTIME_BYTES[device],
    }
    return {name: int(value) for name, value in parts.items()}


def disk_bytes(plan: Plan, saved: int = 0) -> int:
    """Return the most that the run adds to its folder, which has `saved` checkpoints already."""
    settings = plan.recipe.checkpoint
    # A new checkpoint is complete before an old one goes.
    checkpoints = max(1, settings.keep + 1 - saved) + len(settings.branch_points)
    # A checkpoint has the weights, Adam's two moments, the average and any target, in float32.
    copies = 5 if plan.recipe.objective.uses_target else 4
    # The best weights, too, are replaced only once the next are complete.
    return 4 * plan.parameters * (checkpoints * copies + len(settings.milestones) + 2)
