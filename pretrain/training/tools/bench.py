"""Timing the real training step at the run's mean cost, the sampler and a save."""

import logging
import math
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from data_pipeline.errors import UserError
from pretrain.data.batches import Rows, RowSource, SyntheticRows
from pretrain.device import device_name, matmul_rate, peak_flops, peak_memory_bytes, seconds_of
from pretrain.draws import Draws
from pretrain.formats.checkpoint import Index, Ledger
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.schedule import Step
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.sampling.process import PartialRows, Process
from pretrain.training.autotune import Tuning, fits_on_all, tune
from pretrain.training.saving.saver import Saver
from pretrain.training.step.feed import Feed, Work
from pretrain.training.step.learner import Learner

logger = logging.getLogger(__name__)

_PLANNED_STEPS = 4096
# A CPU is no faster with larger micro-batches, and would overrun --seconds.
_CPU_TOKENS = 2048

FEWEST_STEPS = 3
MOST_STEPS = 400
# The matmul rate is sampled between the steps: this often, and for this share of their time.
_MATMUL_SAMPLES = 8
_MATMUL_SHARE = 1 / 8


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
    device = ranks.device
    if device.type == "cpu" and recipe.batch.micro_tokens is None:
        batch = recipe.batch.model_copy(update={"micro_tokens": _CPU_TOKENS})
        recipe = recipe.model_copy(update={"batch": batch})
    plan = make_plan(recipe, needs_data=False)
    rows = _rows_for(plan)
    (deepspeed, split), choices = fitting_layout(plan, deepspeed, rows, ranks)
    attention = choices.attention
    by_loops = choices.micro_batch_by_loops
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
        "compiled": learner.setup.compiled,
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


def fitting_layout(plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks) -> Tuning:
    """Choose as a run does, but refuse what does not fit: a CPU's process would be killed."""
    tuning = tune(plan, deepspeed, rows, ranks, earlier=None)
    loops = plan.recipe.loop.deepest
    if fits_on_all(plan, rows, ranks, tuning.choices.attention)(tuning.layout, loops):
        return tuning
    raise UserError(
        f"a micro-batch of {tuning.choices.micro_batch} does not fit in memory, with up to "
        f"{loops} loops; try a smaller batch.micro or --size, "
        "--set engine.activation_checkpointing=true, or --ds_config zero3 on more ranks"
    )


def _time_muon(
    plan: Plan, learner: Learner, ranks: Ranks, step_seconds: float
) -> dict[str, float] | None:
    """Return Muon's share of a step's seconds, and its FLOPs over those that a step is charged."""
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
    """Time how long a checkpoint pauses training, and how long it needs afterwards."""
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
    """Time one row, with the default sampler at S = loop.max. A GPU first loads its kernels."""
    objective = plan.recipe.objective
    noise = objective.noise_kind
    batch = rows.read(np.arange(1))
    settings = noise.sampling(batch.length, trained_loops=plan.recipe.loop.max, steps=steps)
    blanked = PartialRows(batch.x0, free=batch.corruptible & ~batch.frame, attended=batch.attended)
    draws = Draws(seed=0, step=0, rows=np.arange(1), batch_size=1)
    turns = 2 if network.embedding.weight.is_cuda else 1
    for _ in range(turns):
        process = Process(network, blanked, draws, settings)
        seconds = seconds_of(partial(noise.fill, process), process.device)
    calls = int(process.calls[0])
    return {"seconds": seconds, "network_calls": calls, "seconds_per_call": seconds / max(calls, 1)}


class _Timed(NamedTuple):
    """One step on this rank. `waiting`, for the next step's data, comes on top of `seconds`."""

    seconds: float
    waiting: float
    projections: int


def typical_steps(plan: Plan, count: int) -> list[Step]:
    """Pick steps at even quantiles of the cost, so that a few have the run's mean depth."""
    steps = sorted(plan.steps(), key=lambda step: (step.loops, step.passes.forwards))
    return [steps[int((index + 0.5) / count * len(steps))] for index in range(count)]


@dataclass(frozen=True, kw_only=True)
class Stopwatch:
    plan: Plan
    learner: Learner
    rows: RowSource
    split: BatchSplit
    by_loops: Sequence[int]
    ranks: Ranks

    def measure(self, seconds: float) -> dict[str, Any]:
        """Steps are cut to fewer micro-batches where whole ones would overrun `seconds`."""
        plan = self.plan
        ranks = self.ranks
        one = self._seconds_for_one_micro_batch()
        micro_batches = min(self.split.accumulation, max(1, int(seconds / FEWEST_STEPS / one)))
        count = min(MOST_STEPS, max(FEWEST_STEPS, int(seconds / (one * micro_batches))))
        logger.info("timing %d steps of %d micro-batches", count, micro_batches)

        feed = self._feed(micro_batches)
        batch_size = ranks.world * micro_batches * self.split.micro
        steps = [
            step._replace(passes=plan.recipe.objective.passes(batch_size, step.moment))
            for step in typical_steps(plan, count)
        ]
        dtype = getattr(torch, self.learner.precision)
        matmul_every = math.ceil(count / _MATMUL_SAMPLES)
        matmul_seconds = _MATMUL_SHARE * max(seconds, one * count) / min(count, _MATMUL_SAMPLES)
        timings = []
        rates = []
        for index, step in enumerate(steps, 1):
            timings.append(self._step(feed, feed.work(step)))
            if index % matmul_every == 0:
                rates.append(matmul_rate(ranks.device, dtype, matmul_seconds))

        working, waiting, projections = zip(*timings, strict=True)
        elapsed = max(ranks.each(lambda: sum(working) + sum(waiting)))
        charged = sum(plan.accountant.charged(step.passes, step.loops) for step in steps)
        executed = sum(
            plan.accountant.executed(step.passes, step.loops, projections=int(projected))
            for step, projected in zip(steps, ranks.sum(projections), strict=True)
        )
        (matmuls,) = ranks.sum([float(np.mean(rates))])
        return {
            "timed_steps": count,
            "timed_accumulation": micro_batches,
            "mean_loops": sum(step.loops for step in steps) / count,
            "seconds_per_step": elapsed / count,
            "tokens_per_second": count * batch_size * plan.network.length / elapsed,
            "flops_per_second": charged / elapsed,
            "executed_flops_per_second": executed / elapsed,
            "matmul_flops_per_second": matmuls,
            "share_of_matmul_rate": executed / elapsed / matmuls,
            "share_waiting_for_data": sum(waiting) / elapsed,
        }

    def _seconds_for_one_micro_batch(self) -> float:
        (middle,) = typical_steps(self.plan, count=1)
        logger.info("warming up with micro-batches of %d rows", self.split.micro)
        # This step meets the peak memory, and moves the weights that start at zero.
        feed = self._feed(micro_batches=min(2, self.split.accumulation))
        self._step(feed, feed.work(middle._replace(loops=self.plan.recipe.loop.deepest)))
        feed = self._feed(micro_batches=1)
        (total,) = self.ranks.sum([self._step(feed, feed.work(middle)).seconds])
        return total / self.ranks.world

    def _feed(self, micro_batches: int) -> Feed:
        """Make a feed for steps that are cut to this many micro-batches."""
        recipe = self.plan.recipe
        size = self.ranks.world * micro_batches * self.split.micro
        cut = recipe.model_copy(update={"batch": recipe.batch.model_copy(update={"size": size})})
        return Feed(cut, self.rows, self.split, self.ranks.rank, self.by_loops)

    def _step(self, feed: Feed, work: Work) -> _Timed:
        """Time a step while the next one's data is made, as in a run. Repeat one that compiles."""
        lr = self.plan.recipe.optimizer.lr
        graphs = graphs_compiled()
        learn = partial(self.learner.learn, work.examples, work.step, tokens=work.tokens, lr=lr)
        with ThreadPoolExecutor(1) as thread:
            following = thread.submit(feed.work, work.step._replace(number=work.step.number + 1))
            seconds = seconds_of(learn, self.ranks.device)
            waiting = seconds_of(following.result, self.ranks.device)
        if any(self.ranks.each(lambda: graphs_compiled() > graphs)):
            return self._step(feed, work)
        return _Timed(seconds, waiting, work.projections)


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
