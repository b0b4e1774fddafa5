"""All that a run would cost, as `pretrain plan` shows it."""

import logging
import math
from pathlib import Path
from typing import Any

from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.formats.engines import GGUF, Portability
from pretrain.planning.assumptions import Assumptions
from pretrain.planning.memory import disk_bytes, estimate_memory
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.repetition import too_much_repetition
from pretrain.planning.step_layout import expected_layout, usable_memory
from pretrain.planning.throughput import bytes_per_step, read_measurement, warn_of_differences
from pretrain.planning.training_data import RowUse, row_use
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)


def quote(
    flags: RunFlags, *, gpus: int | None, assumed: Assumptions, bench: Path | None
) -> dict[str, Any]:
    """Price a run. With `bench`, a saved `pretrain bench --json`, the hours are at its rate."""
    recipe, deepspeed = resolve(flags, gpus)
    plan = make_plan(recipe, needs_data=False)
    # Inherited weights may have changed the loop.
    recipe = plan.recipe
    measured = None if bench is None else read_measurement(bench, plan)
    device_type = "cuda" if measured is None else measured.device_type
    if recipe.engine.device == "cpu":
        device_type = "cpu"
    layout = expected_layout(
        plan,
        deepspeed,
        ranks=gpus or _usual_ranks(recipe),
        device_type=device_type,
        room=usable_memory(device_type, gpu_bytes=assumed.gpu_bytes),
    )
    flops_per_gpu_hour = assumed.flops_per_gpu_hour
    if bench is not None and measured is not None:
        warn_of_differences(bench, measured, plan, layout)
        flops_per_gpu_hour = 3600 * measured.flops_per_second / measured.ranks
    if plan.corpus is None:
        vocab = f"{plan.network.vocab:,}"
        logger.info("no --data, so the vocabulary is assumed to be %s (model.vocab)", vocab)
    rows: dict[str, float | None] = dict.fromkeys(RowUse().facts)
    if plan.corpus is not None:
        use = row_use(plan.corpus)
        use.warn()
        rows |= use.facts
    if repetition := too_much_repetition(plan):
        logger.warning("%s", repetition.warning)
    folders = plan.corpus.folders if plan.corpus else []
    last = plan.last
    tokens = plan.tokens(last.number)
    memory = estimate_memory(plan, layout.deepspeed, layout.split, device_type)
    sent = bytes_per_step(plan, layout, device_type)
    return {
        "recipe": recipe.name,
        "size": recipe.size,
        "preset": recipe.preset,
        "vocab": plan.network.vocab,
        "vocab_assumed": plan.corpus is None,
        "parameters": plan.parameters,
        "active_parameters": plan.active_parameters,
        "exports": _exports(plan),
        "steps": last.number,
        "tokens": tokens,
        "epochs": max(plan.epochs, default=None),
        "epochs_by_source": dict(zip(map(str, folders), plan.epochs, strict=True)),
        "batch_rows": recipe.batch.size,
        "batch_tokens": recipe.batch.size * recipe.model.length,
        "model": recipe.model.model_dump(),
        "loop": recipe.loop.model_dump() | {"gate": recipe.loop.is_gated},
        "optimizer": recipe.optimizer.model_dump(),
        "learning_rates": {
            part: recipe.optimizer.lr * ratio
            for part, ratio in recipe.optimizer.lr_ratios(recipe.model.width).items()
        },
        "warmup_share": plan.warmup,
        "milestones": recipe.checkpoint.milestones,
        **rows,
        "flops": last.flops,
        "parent_flops": plan.parent.flops if plan.parent else 0,
        "inherited_flops": plan.inherited_flops,
        "budget_flops": plan.budget_flops,
        "convention": recipe.budget.convention,
        "flops_per_token": (last.flops - plan.inherited_flops) // tokens,
        "gpu_hours": plan.flops_to_run / flops_per_gpu_hour,
        "hours": plan.flops_to_run / flops_per_gpu_hour / layout.split.ranks,
        "disk_bytes": disk_bytes(plan),
        "measured_on": measured.device if measured else None,
        "utilisation": None if measured else assumed.utilisation,
        "peak_flops": None if measured else assumed.peak_flops,
        "gpus": layout.split.ranks,
        "micro_batch": layout.split.micro,
        "accumulation": layout.split.accumulation,
        "zero_stage": layout.deepspeed.stage,
        "device_type": device_type,
        "precision": layout.deepspeed.precision(bf16_device=device_type == "cuda"),
        "communication_bytes_per_step": sent,
        "bandwidth_bytes_per_second": assumed.bytes_per_second,
        "communication_seconds_per_step": sent / assumed.bytes_per_second,
        "memory_bytes": sum(memory.values()),
        "memory_bytes_by_purpose": memory,
    }


def _exports(plan: Plan) -> dict[str, str | None]:
    """Return the layouts that fit with None, and for the usual ones that do not, the reason."""
    vocabulary = load_vocabulary(plan.corpus.folders[0]) if plan.corpus else None
    recipe = plan.recipe
    portability = Portability(plan.network, recipe.loop.max, recipe.objective.noise, vocabulary)
    names = [*portability.fitting, portability.native(with_a2d=False), GGUF]
    return {name: portability.problem(name) for name in names}


def _usual_ranks(recipe: Recipe) -> int:
    """Return the size's usual GPUs, or fewer if the batch is too small for them."""
    batch = recipe.batch
    rows_to_share = batch.size // (batch.micro or 1) // (batch.accumulation or 1)
    return math.gcd(recipe.engine.gpus, rows_to_share)
