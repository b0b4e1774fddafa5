"""Times the real training step, the sampler and a save, and leaves nothing behind."""

import logging
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_pipeline.errors import UserError
from pretrain.batches import Rows, RowSource, SyntheticRows
from pretrain.checkpoint import Index, Ledger
from pretrain.device import device_name, matmul_rate, peak_memory_bytes, seconds_of
from pretrain.draws import Draws
from pretrain.hardware import peak_flops
from pretrain.network.transformer import LoopedTransformer
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.recipe.plan import Plan, Step, make_plan
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.recipe.step_layout import StepLayout, splits_to_try
from pretrain.sampling.choice import fill, settings_for
from pretrain.sampling.process import Canvas, Process
from pretrain.training.attention import attention_backend, choose_attention
from pretrain.training.capacity import search_layout
from pretrain.training.compilation import graphs_compiled
from pretrain.training.feed import Feed, Work
from pretrain.training.learner import Learner, precision_on
from pretrain.training.ranks import Ranks
from pretrain.training.saving import Saver

logger = logging.getLogger(__name__)

FEWEST_STEPS, MOST_STEPS = 3, 400
_PLANNED_STEPS = 4096
# A CPU is no faster with larger micro-batches, and would overrun --seconds.
_CPU_TOKENS = 2048
# The matmul rate is sampled between the steps, for this share of their time.
_MATMUL_SHARE = 1 / 8


class _Timed(NamedTuple):
    """One step on this rank. `waiting`, for the next step's data, comes on top of `seconds`."""

    seconds: float
    waiting: float
    projections: int


def typical_steps(plan: Plan, count: int) -> list[Step]:
    """Steps at even quantiles of the cost, so that a few of them have the run's mean depth."""
    steps = sorted(plan.steps(), key=lambda step: (step.loops, step.passes.forwards))
    return [steps[int((index + 0.5) / count * len(steps))] for index in range(count)]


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
    plan, device = make_plan(recipe, needs_data=False), ranks.device
    rows: RowSource = (
        Rows(plan.corpus, "train", recipe.seed)
        if plan.corpus
        else SyntheticRows(plan.network.vocab, plan.network.length)
    )
    if isinstance(rows, Rows):
        # Nothing is learned, and a run checks its shards in the background.
        for shard in rows.shards:
            shard.split.sound.add(shard.number)
    attention = choose_attention(plan, getattr(torch, precision_on(device, deepspeed)), ranks)
    with attention_backend(attention):
        deepspeed, split = fitting_layout(plan, deepspeed, rows, ranks)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with closing(Learner(plan, deepspeed, split, ranks, attention=attention)) as learner:
        speed = _Stopwatch(plan, learner, rows, split, ranks).measure(seconds)
        memory = max(ranks.each(lambda: peak_memory_bytes(device)))
        sampling = sample_steps and _time_sampling(
            plan, learner.averaged_network(), rows, sample_steps
        )
        saving = _time_saving(learner, ranks, save_in) if save_in else {}
    peak = learner.precision != "float32" and peak_flops(device_name(device))
    return {
        "recipe": recipe.name,
        "size": recipe.size,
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
        **speed,
        "mfu": speed["executed_flops_per_second"] / (peak * ranks.world) if peak else None,
        "peak_memory_bytes": memory,
        "sampling": sampling or None,
        "save_seconds": saving.get("blocking"),
        "save_background_seconds": saving.get("background"),
    }


def fitting_layout(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks
) -> StepLayout:
    splits = splits_to_try(plan.recipe, ranks.world, ranks.device.type, cpu_tokens=_CPU_TOKENS)
    if layout := search_layout(plan, deepspeed, splits, rows, ranks):
        return layout
    raise UserError(
        f"a micro-batch of {splits[0].micro} does not fit in memory, with up to "
        f"{plan.recipe.loop.deepest} loops; try a smaller batch.micro or --size, "
        "--set engine.activation_checkpointing=true, or --ds_config zero3 on more ranks"
    )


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


class _Stopwatch(NamedTuple):
    plan: Plan
    learner: Learner
    rows: RowSource
    split: BatchSplit
    ranks: Ranks

    def feed(self, micro_batches: int) -> Feed:
        """For steps that are cut to this many micro-batches."""
        recipe, split = self.plan.recipe, replace(self.split, accumulation=micro_batches)
        batch = recipe.batch.model_copy(update={"size": split.ranks * micro_batches * split.micro})
        return Feed(recipe.model_copy(update={"batch": batch}), self.rows, split, self.ranks.rank)

    def step(self, feed: Feed, work: Work) -> _Timed:
        """With a step's data being made beside it, as in a run. One that compiles is repeated."""
        lr, device, graphs = self.plan.recipe.optimizer.lr, self.ranks.device, graphs_compiled()
        learn = partial(self.learner.learn, work.examples, work.step, work.tokens, lr)
        with ThreadPoolExecutor(1) as thread:
            following = thread.submit(feed.work, work.step._replace(number=work.step.number + 1))
            timed = _Timed(
                seconds_of(learn, device), seconds_of(following.result, device), work.projections
            )
        return (
            self.step(feed, work)
            if any(self.ranks.each(lambda: graphs_compiled() > graphs))
            else timed
        )

    def measure(self, seconds: float) -> dict[str, Any]:
        plan, ranks, split, middle = (
            self.plan,
            self.ranks,
            self.split,
            typical_steps(self.plan, 1)[0],
        )
        logger.info("warming up with micro-batches of %d rows", split.micro)
        # This step meets the peak memory, and moves the weights that start at zero.
        feed = self.feed(min(2, split.accumulation))
        self.step(feed, feed.work(middle._replace(loops=plan.recipe.loop.deepest)))
        feed = self.feed(1)
        one = ranks.sum([self.step(feed, feed.work(middle)).seconds])[0] / ranks.world
        micro_batches = min(split.accumulation, max(1, int(seconds / FEWEST_STEPS / one)))
        count = min(MOST_STEPS, max(FEWEST_STEPS, int(seconds / (one * micro_batches))))
        logger.info("timing %d steps of %d micro-batches", count, micro_batches)

        feed, size = self.feed(micro_batches), ranks.world * micro_batches * split.micro
        passes, dtype = plan.recipe.objective.passes, getattr(torch, self.learner.precision)
        steps = [s._replace(passes=passes(size, s.moment)) for s in typical_steps(plan, count)]
        timings, rates = [], []
        for index, step in enumerate(steps, 1):
            timings.append(self.step(feed, feed.work(step)))
            if index % -(-count // 8) == 0:
                share = _MATMUL_SHARE * max(seconds, one * count) / min(count, 8)
                rates.append(matmul_rate(ranks.device, dtype, share))
        working, waiting, projections = zip(*timings, strict=True)
        elapsed, accountant = max(ranks.each(lambda: sum(working + waiting))), plan.accountant
        executed = sum(
            accountant.executed(step.passes, step.loops, int(projected))
            for step, projected in zip(steps, ranks.sum(projections), strict=True)
        )
        matmuls = ranks.sum([float(np.mean(rates))])[0]
        return {
            "timed_steps": count,
            "timed_accumulation": micro_batches,
            "mean_loops": sum(step.loops for step in steps) / count,
            "seconds_per_step": elapsed / count,
            "tokens_per_second": count * size * plan.network.length / elapsed,
            "flops_per_second": sum(accountant.charged(s.passes, s.loops) for s in steps) / elapsed,
            "executed_flops_per_second": executed / elapsed,
            "matmul_flops_per_second": matmuls,
            "share_of_matmul_rate": executed / elapsed / matmuls,
            "share_waiting_for_data": sum(waiting) / elapsed,
        }


def _time_sampling(
    plan: Plan, network: LoopedTransformer, rows: RowSource, steps: int
) -> dict[str, Any]:
    """One row, with the default sampler at S = loop.max. A GPU first loads its kernels."""
    objective, batch = plan.recipe.objective, rows.read(np.arange(1))
    settings = settings_for(objective.noise, batch.length, plan.recipe.loop.max, steps=steps)
    canvas = Canvas(batch.x0, batch.corruptible & ~batch.frame, batch.attended)
    for _ in range(1 + network.embedding.weight.is_cuda):
        process = Process(network, canvas, Draws(0, 0, np.arange(1), 1), settings)
        work = partial(
            fill, process, objective.noise, predicts_posterior=objective.predicts_posterior
        )
        seconds = seconds_of(work, process.device)
    calls = int(process.calls[0])
    return {"seconds": seconds, "network_calls": calls, "seconds_per_call": seconds / max(calls, 1)}
