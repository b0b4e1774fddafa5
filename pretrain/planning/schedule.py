"""The steps that a budget pays for, with the loop count and the cost of each.

A run may have millions. They are summed in chunks, and are walked one by one only in training.
"""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import count, dropwhile, islice
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.errors import UserError
from pretrain.data.batches import Corpus
from pretrain.data.row_order import MIXTURE_PERIOD
from pretrain.draws import Ints, uniform
from pretrain.flops import Accountant, Passes
from pretrain.formats.record import Lineage
from pretrain.objectives.consistency_schedules import ConsistencySchedules
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Moment, Objective
from pretrain.objectives.stand_ins import is_plugin
from pretrain.recipe.checking import teacher_budget
from pretrain.recipe.schema import BudgetSettings, LoopSettings, Recipe

_CHUNK_STEPS = 4096
LOGNORMAL_SPREAD = 0.5


class Step(NamedTuple):
    """Step `number`, counted from 1. `flops` is the total that is spent once it is done.

    That total includes what the run's initial model cost.
    """

    number: int
    loops: int
    moment: Moment
    passes: Passes
    flops: int
    progress_after: float


class Totals(NamedTuple):
    """The steps that are done, and the FLOPs that are spent by then."""

    steps: int
    flops: int


@dataclass(frozen=True)
class StepSchedule:
    """The steps after `start`. Progress is counted from the `inherited` FLOPs."""

    recipe: Recipe
    accountant: Accountant
    inherited: int
    start: Totals
    # The progress before which S = 1.
    loops_begin: float

    def steps(self, after: int = 0) -> Iterator[Step]:
        """Yield every step that fits in the budget, and comes after step number `after`."""
        if after <= self.start.steps:
            return self._walk(self.start)
        steps = self._walk(self._last_boundary(before=lambda totals: totals.steps > after))
        return dropwhile(lambda step: step.number <= after, steps)

    @cached_property
    def last(self) -> Step | None:
        # The budget may end just where a chunk does.
        for totals in reversed(self._boundaries):
            if final := deque(self._walk(totals), maxlen=1):
                return final[0]
        return None

    def first_step(self, is_reached: Callable[[Totals], bool]) -> Step | None:
        """Return the first step after which `is_reached` holds. It must go on holding."""
        steps = self._walk(self._last_boundary(before=is_reached))
        return next((step for step in steps if is_reached(Totals(step.number, step.flops))), None)

    def progress_at(self, totals: Totals) -> float:
        budget = self.recipe.budget
        if budget.flops:
            return (totals.flops - self.inherited) / (budget.flops - self.inherited)
        assert budget.steps is not None
        return totals.steps / budget.steps

    def draws(self, first: int) -> Iterator[tuple[int, float]]:
        """Yield each step's loop count, if the loops have begun, and the objective's coin."""
        seed = self.recipe.seed
        for start in count(first, _CHUNK_STEPS):
            numbers = np.arange(start, start + _CHUNK_STEPS)
            loops = loop_counts(self.recipe.loop, self.accountant, seed, numbers)
            yield from zip(loops.tolist(), uniform(seed, "coin", numbers).tolist(), strict=True)

    def _walk(self, totals: Totals) -> Iterator[Step]:
        passes_at = partial(self.recipe.objective.passes, self.recipe.batch.size)
        charged = cache(self.accountant.charged)
        most_steps, most_flops = self._limits
        spent = totals.flops
        if spent >= most_flops:
            return
        progress = self.progress_at(totals)
        for number, (drawn, coin) in enumerate(
            self.draws(first=totals.steps + 1), totals.steps + 1
        ):
            loops = 1 if progress < self.loops_begin else drawn
            moment = Moment(progress, coin)
            passes = passes_at(moment)
            spent += charged(passes, loops)
            if number > most_steps or spent > most_flops:
                return
            progress = self.progress_at(Totals(number, spent))
            yield Step(number, loops, moment, passes, spent, progress)

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """The most steps and the most FLOPs that the budget allows."""
        budget = self.recipe.budget
        return budget.steps or math.inf, budget.flops or math.inf

    def _is_in_budget(self, totals: Totals) -> bool:
        most_steps, most_flops = self._limits
        return totals.steps <= most_steps and totals.flops <= most_flops

    def _last_boundary(self, before: Callable[[Totals], bool]) -> Totals:
        return self._boundaries[max(0, bisect_left(self._boundaries, True, key=before) - 1)]

    @cached_property
    def _boundaries(self) -> list[Totals]:
        """The totals at the start, and at the end of each whole chunk of steps."""
        boundaries = [self.start]
        while (following := self._after_chunk(boundaries[-1])) and self._is_in_budget(following):
            boundaries.append(following)
        return boundaries

    def _after_chunk(self, totals: Totals) -> Totals | None:
        _, most_flops = self._limits
        if totals.flops >= most_flops:
            return None
        if _can_be_summed(self.recipe.objective):
            summed = self._summed_chunk(totals)
            begin_within = self.progress_at(totals) < self.loops_begin < self.progress_at(summed)
            if not begin_within:
                return summed
        walked = list(islice(self._walk(totals), _CHUNK_STEPS))
        return Totals(walked[-1].number, walked[-1].flops) if len(walked) == _CHUNK_STEPS else None

    def _summed_chunk(self, totals: Totals) -> Totals:
        numbers = totals.steps + 1 + np.arange(_CHUNK_STEPS)
        coins: Any = uniform(self.recipe.seed, "coin", numbers)
        passes = self.recipe.objective.passes(self.recipe.batch.size, Moment(0.0, coins))
        forwards = np.broadcast_to(passes.forwards, numbers.shape)
        loops = loop_counts(self.recipe.loop, self.accountant, self.recipe.seed, numbers)
        if self.progress_at(totals) < self.loops_begin:
            loops = np.ones_like(loops)
        # A step's cost is linear in its passes, and in its loops.
        one_pass = Passes(with_gradient=0, forward_only=1)
        without_loops = self.accountant.charged(one_pass, loops=0)
        a_loop = self.accountant.charged(one_pass, loops=1) - without_loops
        cost = int(forwards.sum()) * without_loops + int((forwards * loops).sum()) * a_loop
        return Totals(totals.steps + _CHUNK_STEPS, totals.flops + cost)


def _can_be_summed(objective: Objective) -> bool:
    """Say whether `passes` ignores the progress, and takes an array of coins."""
    if type(objective).passes is Objective.passes:
        return True
    if is_plugin(objective.kind):
        return False
    if isinstance(objective, ConsistencySchedules) and objective.always_runs_target:
        return True
    return isinstance(objective, Distillation) or not objective.has_schedule


def loop_counts(loop: LoopSettings, accountant: Accountant, seed: int, steps: Ints) -> Ints:
    """Return the loop count S of each step once the loops have begun, alike on every rank."""
    if loop.counts == "fixed" or loop.max == 1:
        return np.full(len(steps), loop.max)
    u = uniform(seed, "loops", steps)
    if loop.counts == "uniform":
        return 1 + (u * loop.max).astype(np.int64)
    if loop.counts == "flop_proportional":
        # Each S then gets the same share of the FLOPs.
        costs = [accountant.charged(Passes(1), loops=count) for count in range(1, loop.max + 1)]
        odds = np.cumsum(1 / np.array(costs, dtype=np.float64))
        return 1 + np.searchsorted(odds[:-1] / odds[-1], u, side="right")
    # S = 1 + Poisson(rate), with a log-normal rate that gives S the uniform draw's mean.
    # The normal draw is by Box and Muller.
    radius = np.sqrt(-2 * np.log(uniform(seed, "loop radius", steps)))
    normal = radius * np.cos(2 * np.pi * uniform(seed, "loop angle", steps))
    rate = (loop.max - 1) / 2 * np.exp(LOGNORMAL_SPREAD * normal - LOGNORMAL_SPREAD**2 / 2)
    # This takes a second to import, and few runs need it.
    from scipy.stats import poisson

    return np.minimum(1 + poisson.ppf(u, rate), loop.deepest).astype(np.int64)


def with_budget_in_steps(recipe: Recipe, corpus: Corpus | None, lineage: Lineage) -> Recipe:
    """Return the recipe with the most steps that stay within its epochs or tokens.

    Like any budget, those include what a parent has read.
    """
    if recipe.budget.flops or recipe.budget.steps:
        return recipe
    batch_size = recipe.batch.size
    rows = _rows_in_budget(recipe, corpus)
    done = lineage.parent.step if lineage.parent else 0
    rows_left = rows - lineage.rows_read(done, batch_size=batch_size)
    steps = done + rows_left // batch_size
    if steps < 1:
        raise UserError(
            f"the budget is {rows:,} rows, which is under one step of {batch_size:,}; raise "
            "budget.epochs or budget.tokens, or lower batch.size"
        )
    budget = BudgetSettings(steps=steps, convention=recipe.budget.convention)
    recipe = recipe.model_copy(update={"budget": budget})
    if recipe.teacher is None:
        return recipe
    teacher = recipe.teacher.model_copy(update={"budget": teacher_budget(recipe)})
    return recipe.model_copy(update={"teacher": teacher})


def _rows_in_budget(recipe: Recipe, corpus: Corpus | None) -> int:
    """Return the budget in rows. A mixture's epochs are those of its most repeated folder."""
    budget = recipe.budget
    if budget.tokens:
        return budget.tokens // recipe.model.length
    assert budget.epochs is not None
    if corpus is None:
        raise UserError("budget.epochs depends on the data; pass --data, or give --flops")
    shares = np.diff(corpus.slots) / MIXTURE_PERIOD
    rows_an_epoch = np.min(corpus.row_counts("train") * corpus.distinct_shares / shares)
    return round(budget.epochs * rows_an_epoch)
