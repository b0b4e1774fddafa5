"""The steps that a budget pays for. Millions of them are summed in arrays, and walked only once."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import count, dropwhile, islice
from typing import Any, NamedTuple

import numpy as np

from pretrain.draws import Ints, uniform
from pretrain.flops import Accountant, Passes
from pretrain.objectives.interface import Moment
from pretrain.planning.loop_counts import loop_counts
from pretrain.recipe.schema import Recipe

# The steps between two marks.
_STRETCH = 4096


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


class Mark(NamedTuple):
    """The steps that are `done`, and the FLOPs that are `spent` by then."""

    done: int
    spent: int


class _Unread:
    """In place of a number that the answer must not depend on. Any use of it is a TypeError."""

    def __bool__(self) -> bool:
        raise TypeError

    def __eq__(self, other: object) -> bool:
        raise TypeError


@dataclass(frozen=True)
class Course:
    """The steps after `start`. Progress is counted from the `inherited` FLOPs."""

    recipe: Recipe
    accountant: Accountant
    inherited: int
    start: Mark
    # The progress before which S = 1.
    loops_begin: float

    def steps(self, after: int = 0) -> Iterator[Step]:
        """Every step that fits in the budget, and comes after step number `after`."""
        if after <= self.start.done:
            return self._walk(self.start)
        steps = self._walk(self._last_mark(before=lambda mark: mark.done > after))
        return dropwhile(lambda step: step.number <= after, steps)

    @cached_property
    def last(self) -> Step | None:
        # The budget may end just on a mark.
        for mark in reversed(self._marks):
            if final := deque(self._walk(mark), maxlen=1):
                return final[0]
        return None

    def first_step(self, is_reached: Callable[[Mark], bool]) -> Step | None:
        """The first that ends on a mark which `is_reached`. All later marks must be so too."""
        steps = self._walk(self._last_mark(before=is_reached))
        return next((step for step in steps if is_reached(Mark(step.number, step.flops))), None)

    def progress_at(self, done: int, spent: int) -> float:
        budget = self.recipe.budget
        if budget.flops:
            return (spent - self.inherited) / (budget.flops - self.inherited)
        assert budget.steps is not None
        return done / budget.steps

    def draws(self, first: int) -> Iterator[tuple[int, float]]:
        """Each step's loop count, if the loops have begun by then, and the objective's coin."""
        seed = self.recipe.seed
        for start in count(first, _STRETCH):
            numbers = np.arange(start, start + _STRETCH)
            loops = loop_counts(self.recipe.loop, self.accountant, seed, numbers)
            yield from zip(loops.tolist(), uniform(seed, "coin", numbers).tolist(), strict=True)

    def _walk(self, mark: Mark) -> Iterator[Step]:
        passes_at = partial(self.recipe.objective.passes, self.recipe.batch.size)
        charged = cache(self.accountant.charged)
        most_steps, most_flops = self._limits
        spent = mark.spent
        if spent >= most_flops:
            return
        progress = self.progress_at(*mark)
        for number, (drawn, coin) in enumerate(self.draws(first=mark.done + 1), mark.done + 1):
            loops = 1 if progress < self.loops_begin else drawn
            moment = Moment(progress, coin)
            passes = passes_at(moment)
            spent += charged(passes, loops)
            if number > most_steps or spent > most_flops:
                return
            progress = self.progress_at(number, spent)
            yield Step(number, loops, moment, passes, spent, progress)

    @cached_property
    def _limits(self) -> tuple[float, float]:
        """On the steps and on the FLOPs."""
        budget = self.recipe.budget
        return budget.steps or math.inf, budget.flops or math.inf

    def _is_in_budget(self, mark: Mark) -> bool:
        most_steps, most_flops = self._limits
        return mark.done <= most_steps and mark.spent <= most_flops

    def _last_mark(self, before: Callable[[Mark], bool]) -> Mark:
        return self._marks[max(0, bisect_left(self._marks, True, key=before) - 1)]

    @cached_property
    def _marks(self) -> list[Mark]:
        """The start, and the end of each whole stretch of steps."""
        marks = [self.start]
        while (following := self._after_stretch(marks[-1])) and self._is_in_budget(following):
            marks.append(following)
        return marks

    def _after_stretch(self, mark: Mark) -> Mark | None:
        _, most_flops = self._limits
        if mark.spent >= most_flops:
            return None
        if summed := self._summed_stretch(mark):
            begin_within = self.progress_at(*mark) < self.loops_begin < self.progress_at(*summed)
            if not begin_within:
                return summed
        walked = list(islice(self._walk(mark), _STRETCH))
        return Mark(walked[-1].number, walked[-1].flops) if len(walked) == _STRETCH else None

    def _summed_stretch(self, mark: Mark) -> Mark | None:
        numbers = mark.done + 1 + np.arange(_STRETCH)
        forwards = self._forwards_of(numbers)
        if forwards is None:
            return None
        loops = loop_counts(self.recipe.loop, self.accountant, self.recipe.seed, numbers)
        if self.progress_at(*mark) < self.loops_begin:
            loops = np.ones_like(loops)
        # A step's cost is linear in its passes, and in its loops.
        one_pass = Passes(with_gradient=0, forward_only=1)
        without_loops = self.accountant.charged(one_pass, loops=0)
        a_loop = self.accountant.charged(one_pass, loops=1) - without_loops
        cost = int(forwards.sum()) * without_loops + int((forwards * loops).sum()) * a_loop
        return Mark(mark.done + _STRETCH, mark.spent + cost)

    def _forwards_of(self, numbers: Ints) -> Ints | None:
        """Of these steps at once. None if the objective reads the progress, or takes no arrays."""
        objective = self.recipe.objective
        progress: Any = _Unread() if objective.has_schedule else 0.0
        coins: Any = uniform(self.recipe.seed, "coin", numbers)
        try:
            passes = objective.passes(self.recipe.batch.size, Moment(progress, coins))
        except Exception:
            return None
        return np.broadcast_to(passes.forwards, numbers.shape)
