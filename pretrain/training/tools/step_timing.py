"""Time the real training step, at the run's mean cost."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from pretrain.batches import RowSource
from pretrain.device import matmul_rate, seconds_of
from pretrain.planning.course import Step
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit
from pretrain.training.step.feed import Feed, Work
from pretrain.training.step.learner import Learner
from pretrain.training.tuning.compile_choice import graphs_compiled

logger = logging.getLogger(__name__)

FEWEST_STEPS = 3
MOST_STEPS = 400
# The matmul rate is sampled between the steps: this often, and for this share of their time.
_MATMUL_SAMPLES = 8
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
        """For steps that are cut to this many micro-batches."""
        recipe = self.plan.recipe
        split = replace(self.split, accumulation=micro_batches)
        batch = recipe.batch.model_copy(update={"size": split.ranks * micro_batches * split.micro})
        cut = recipe.model_copy(update={"batch": batch})
        return Feed(cut, self.rows, split, self.ranks.rank, self.by_loops)

    def _step(self, feed: Feed, work: Work) -> _Timed:
        """With a step's data being made beside it, as in a run. One that compiles is repeated."""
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
