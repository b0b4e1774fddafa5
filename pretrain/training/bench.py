"""Times the real training step and the sampler, and writes nothing."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from pretrain.batches import Rows, RowSource, SyntheticRows
from pretrain.device import device_name, peak_memory_bytes, wait_for
from pretrain.draws import Draws
from pretrain.hardware import peak_flops
from pretrain.network.transformer import LoopedTransformer
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.recipe.plan import Plan, Step, make_plan
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.sampling.choice import fill, settings_for
from pretrain.sampling.process import Canvas, Process
from pretrain.training.capacity import largest_split
from pretrain.training.feed import Feed, Work
from pretrain.training.learner import Learner
from pretrain.training.ranks import Ranks

logger = logging.getLogger(__name__)

FEWEST_STEPS, MOST_STEPS = 3, 400
_PLANNED_STEPS = 4096


@dataclass
class _Clock:
    """The seconds that some work took on the device, and its FLOPs."""

    device: torch.device
    seconds: float = field(default=0.0, init=False)
    flops: float = field(default=0.0, init=False)

    def time(self, work: Callable[[], object], flops: float = 0) -> float:
        wait_for(self.device)
        start = time.perf_counter()
        work()
        wait_for(self.device)
        self.seconds += (taken := time.perf_counter() - start)
        self.flops += flops
        return taken


class _Matmuls:
    """The device's sustained rate on large square matmuls, sampled between the steps."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._side = 2048 if device.type == "cpu" else 8192
        self._matrices = torch.randn(3, self._side, self._side, device=device, dtype=dtype)
        self.clock = _Clock(device)
        self._multiply()

    def _multiply(self) -> None:
        torch.mm(self._matrices[0], self._matrices[1].T, out=self._matrices[2])

    def run_until(self, seconds: float) -> None:
        while self.clock.seconds < seconds:
            self.clock.time(lambda: [self._multiply() for _ in range(2)], 4 * self._side**3)


def typical_steps(plan: Plan, count: int) -> list[Step]:
    """Steps at even quantiles of the cost, so that a few of them have the run's mean depth."""
    steps = sorted(plan.steps(), key=lambda step: (step.loops, step.passes.forwards))
    return [steps[int((index + 0.5) / count * len(steps))] for index in range(count)]


def bench(
    recipe: Recipe, deepspeed: DeepSpeedFile, ranks: Ranks, seconds: float, sample_steps: int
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
    split = largest_split(plan, deepspeed, rows, ranks)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    with closing(Learner(plan, deepspeed, split, ranks)) as learner:
        speed = _time_training(plan, learner, rows, split, ranks, seconds)
        memory = max(ranks.each(lambda: peak_memory_bytes(device)))
        network = learner.averaged_network()
    peak = learner.precision != "float32" and peak_flops(device_name(device))
    return {
        "recipe": recipe.name,
        "size": recipe.size,
        "parameters": plan.parameters,
        "vocab": plan.network.vocab,
        "synthetic_rows": plan.corpus is None,
        "device": device_name(device),
        "ranks": ranks.world,
        "zero_stage": deepspeed.stage,
        "precision": learner.precision,
        "compiled": learner.compiled,
        "convention": recipe.budget.convention,
        "micro_batch": split.micro,
        "accumulation": split.accumulation,
        **speed,
        "mfu": speed["executed_flops_per_second"] / (peak * ranks.world) if peak else None,
        "peak_memory_bytes": memory,
        "sampling": _time_sampling(plan, network, rows, sample_steps) if sample_steps else None,
    }


def _time_training(
    plan: Plan, learner: Learner, rows: RowSource, split: BatchSplit, ranks: Ranks, seconds: float
) -> dict[str, Any]:
    recipe, middle = plan.recipe, typical_steps(plan, 1)[0]

    def learn(work: Work) -> None:
        learner.learn(work.examples, work.step, work.tokens, recipe.optimizer.lr)

    def feed_of(micro_batches: int) -> Feed:
        size = ranks.world * micro_batches * split.micro
        shorter = recipe.model_copy(
            update={"batch": recipe.batch.model_copy(update={"size": size})}
        )
        return Feed(shorter, rows, replace(split, accumulation=micro_batches), ranks.rank)

    logger.info("warming up with micro-batches of %d rows", split.micro)
    # These steps compile, meet the peak memory, and move the weights that start at zero.
    learn(feed_of(min(2, split.accumulation)).work(middle._replace(loops=recipe.loop.deepest)))
    trial = feed_of(1).work(middle)
    one = ranks.sum([_Clock(ranks.device).time(lambda: learn(trial))])[0] / ranks.world
    timed = min(split.accumulation, max(1, int(seconds / FEWEST_STEPS / one)))
    count = min(MOST_STEPS, max(FEWEST_STEPS, int(seconds / (one * timed))))
    logger.info("timing %d steps of %d micro-batches", count, timed)

    size, steps = ranks.world * timed * split.micro, typical_steps(plan, count)
    steps = [step._replace(passes=recipe.objective.passes(size, step.moment)) for step in steps]
    clock, waiting, projections = _Clock(ranks.device), 0.0, []
    matmuls = _Matmuls(ranks.device, getattr(torch, learner.precision))
    # One more step at each end: a run's feed is under way, and always has a next step to make.
    works = feed_of(timed).ahead([middle, *steps, middle])
    next(works)
    for _ in steps:
        if not projections:
            matmuls.run_until(seconds / 50)
        start, work = time.perf_counter(), next(works)
        waiting += time.perf_counter() - start
        clock.time(lambda: learn(work))  # noqa: B023
        projections.append(work.projections)
        matmuls.run_until(clock.seconds / 8)
    elapsed, accountant = max(ranks.each(lambda: clock.seconds + waiting)), plan.accountant
    executed = sum(
        accountant.executed(step.passes, step.loops, int(projected))
        for step, projected in zip(steps, ranks.sum(projections), strict=True)
    )
    matmul_rate = ranks.sum([matmuls.clock.flops / matmuls.clock.seconds])[0]
    return {
        "timed_steps": count,
        "timed_accumulation": timed,
        "mean_loops": sum(step.loops for step in steps) / count,
        "seconds_per_step": elapsed / count,
        "tokens_per_second": count * size * plan.network.length / elapsed,
        "flops_per_second": sum(accountant.charged(s.passes, s.loops) for s in steps) / elapsed,
        "executed_flops_per_second": executed / elapsed,
        "matmul_flops_per_second": matmul_rate,
        "share_of_matmul_rate": executed / elapsed / matmul_rate,
        "share_waiting_for_data": waiting / elapsed,
    }


def _time_sampling(
    plan: Plan, network: LoopedTransformer, rows: RowSource, steps: int
) -> dict[str, Any]:
    """One row, with the default sampler at S = loop.max."""
    objective, batch = plan.recipe.objective, rows.read(np.arange(1))
    settings = settings_for(objective.noise, batch.length, plan.recipe.loop.max, steps=steps)
    canvas = Canvas(batch.x0, batch.corruptible & ~batch.frame, batch.attended)
    process = Process(network, canvas, Draws(0, 0, np.arange(1), 1), settings)
    seconds = _Clock(process.device).time(
        lambda: fill(process, objective.noise, predicts_posterior=objective.predicts_posterior)
    )
    calls = int(process.calls[0])
    return {"seconds": seconds, "network_calls": calls, "seconds_per_call": seconds / max(calls, 1)}
