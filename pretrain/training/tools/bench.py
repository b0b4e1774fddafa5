"""Times the real training step, the sampler and a save, and leaves nothing behind."""

import logging
import shutil
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_pipeline.errors import UserError
from pretrain.batches import Rows, RowSource, SyntheticRows
from pretrain.device import device_name, peak_flops, peak_memory_bytes, seconds_of
from pretrain.draws import Draws
from pretrain.formats.checkpoint import Index, Ledger
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.step_layout import (
    StepLayout,
    best_layout,
    layouts_to_try,
    micro_batch_by_loops,
    splits_to_try,
)
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.sampling.process import Canvas, Process
from pretrain.training.saving.saver import Saver
from pretrain.training.step.learner import Learner, precision_on
from pretrain.training.tools.step_timing import Stopwatch
from pretrain.training.tuning.attention import choose_attention
from pretrain.training.tuning.capacity import fits_on_all

logger = logging.getLogger(__name__)

_PLANNED_STEPS = 4096
# A CPU is no faster with larger micro-batches, and would overrun --seconds.
_CPU_TOKENS = 2048


def bench(
    recipe: Recipe,
    deepspeed: DeepSpeedFile,
    ranks: Ranks,
    seconds: float,
    sample_steps: int,
    save_in: Path | None = None,
) -> dict[str, Any]:
    """Rates are of all ranks together, and memory is the fullest rank's. All ranks call this."""
    # Neither the budget nor the initial weights change what a step costs.
    budget = BudgetSettings(steps=_PLANNED_STEPS, convention=recipe.budget.convention)
    recipe = recipe.model_copy(update={"budget": budget, "teacher": None, "init_from": None})
    plan = make_plan(recipe, needs_data=False)
    device = ranks.device
    rows = _rows_for(plan)
    attention = choose_attention(plan, getattr(torch, precision_on(device, deepspeed)), ranks)
    (deepspeed, split), by_loops = fitting_layout(plan, deepspeed, rows, ranks, attention)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with closing(Learner(plan, deepspeed, split, ranks, attention=attention)) as learner:
        stopwatch = Stopwatch(
            plan=plan, learner=learner, rows=rows, split=split, by_loops=by_loops, ranks=ranks
        )
        speed = stopwatch.measure(seconds)
        memory = max(ranks.each(lambda: peak_memory_bytes(device)))
        muon = _time_muon(plan, learner, ranks, speed["seconds_per_step"])
        sampling = None
        if sample_steps:
            sampling = _time_sampling(plan, learner.network_of("ema"), rows, steps=sample_steps)
        saving = _time_saving(learner, ranks, save_in) if save_in else {}
    peak = None if learner.precision == "float32" else peak_flops(device_name(device))
    return {
        "recipe": recipe.name,
        "size": recipe.size,
        "preset": recipe.preset,
        "parameters": plan.parameters,
        "vocab": plan.network.vocab,
        "synthetic_rows": plan.corpus is None,
        "device": device_name(device),
        "device_type": device.type,
        "ranks": ranks.world,
        "zero_stage": deepspeed.stage,
        "precision": learner.precision,
        "compiled": learner.compiled,
        "attention": attention,
        "convention": recipe.budget.convention,
        "micro_batch": split.micro,
        "accumulation": split.accumulation,
        "micro_batch_by_loops": by_loops,
        **speed,
        "mfu": speed["executed_flops_per_second"] / (peak * ranks.world) if peak else None,
        "peak_memory_bytes": memory,
        "muon": muon,
        "sampling": sampling,
        "save_seconds": saving.get("blocking"),
        "save_background_seconds": saving.get("background"),
    }


def _rows_for(plan: Plan) -> RowSource:
    if plan.corpus is None:
        return SyntheticRows(plan.network.vocab, plan.network.length)
    rows = Rows(plan.corpus, "train", plan.recipe.seed)
    # Nothing is learned, and a run checks its shards in the background.
    for shard in rows.shards:
        shard.split.sound.add(shard.number)
    return rows


def fitting_layout(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks, attention: str
) -> tuple[StepLayout, list[int]]:
    """With the micro-batch for each loop count, if they differ."""
    splits = splits_to_try(plan.recipe, ranks.world, ranks.device.type, cpu_tokens=_CPU_TOKENS)
    fits = fits_on_all(plan, rows, ranks, attention)
    layouts = layouts_to_try(plan.recipe, deepspeed, splits)
    if layout := best_layout(layouts, fits, plan.recipe.loop.deepest):
        return layout, micro_batch_by_loops(layout, splits, fits, plan.recipe.loop)
    raise UserError(
        f"a micro-batch of {splits[0].micro} does not fit in memory, with up to "
        f"{plan.recipe.loop.deepest} loops; try a smaller batch.micro or --size, "
        "--set engine.activation_checkpointing=true, or --ds_config zero3 on more ranks"
    )


def _time_muon(
    plan: Plan, learner: Learner, ranks: Ranks, step_seconds: float
) -> dict[str, float] | None:
    """Its share of a timed step's seconds, and its FLOPs over those that a step is charged."""
    if learner.muon is None:
        return None
    turns = [seconds_of(learner.muon.rehearse, ranks.device) for _ in range(3)]
    seconds = max(ranks.each(lambda: min(turns)))
    return {
        "seconds": seconds,
        "share_of_step": seconds / step_seconds,
        "share_of_flops": plan.accountant.muon * plan.last.number / plan.last.flops,
    }


def _time_saving(learner: Learner, ranks: Ranks, near: Path) -> dict[str, float]:
    """The seconds that a checkpoint takes from training, and those that it needs afterwards."""
    parent = next(path for path in (near, *near.absolute().parents) if path.is_dir())
    try:
        root = Path(ranks.on_main(lambda: tempfile.mkdtemp(prefix=".bench-", dir=parent)))
        saver = Saver(root, learner.partition, keep=1, complete=lambda folder, index: None)
        try:
            index = Index(ledger=Ledger(), parts=[])
            blocking = seconds_of(lambda: saver.begin(index, learner.state), ranks.device)
            background = seconds_of(lambda: saver.advance(wait=True), ranks.device)
        finally:
            saver.close()
            if ranks.main:
                shutil.rmtree(root, ignore_errors=True)
    except OSError as error:
        logger.warning("a save is not timed (%s); --out chooses the disk", error)
        return {}
    return {"blocking": max(ranks.each(lambda: blocking)), "background": background}


def _time_sampling(
    plan: Plan, network: LoopedTransformer, rows: RowSource, steps: int
) -> dict[str, Any]:
    """One row, with the default sampler at S = loop.max. A GPU first loads its kernels."""
    objective = plan.recipe.objective
    noise = objective.noise_kind
    batch = rows.read(np.arange(1))
    settings = noise.sampling(batch.length, trained_loops=plan.recipe.loop.max, steps=steps)
    canvas = Canvas(batch.x0, free=batch.corruptible & ~batch.frame, attended=batch.attended)
    draws = Draws(seed=0, step=0, rows=np.arange(1), batch_size=1)
    turns = 2 if network.embedding.weight.is_cuda else 1
    for _ in range(turns):
        process = Process(
            network, canvas, draws, settings, predicts_posterior=objective.predicts_posterior
        )
        seconds = seconds_of(partial(noise.fill, process), process.device)
    calls = int(process.calls[0])
    return {"seconds": seconds, "network_calls": calls, "seconds_per_call": seconds / max(calls, 1)}
