"""Each step's corrupted micro-batches for this rank, made one step ahead."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from pretrain.batches import RowSource
from pretrain.draws import Draws, Ints
from pretrain.objectives.interface import Example, Moment
from pretrain.planning.course import Step
from pretrain.recipe.deepspeed_config import BatchSplit
from pretrain.recipe.schema import Recipe


@dataclass(frozen=True)
class Work:
    """`tokens` is the loss's denominator, for the global batch."""

    step: Step
    examples: list[Example]
    tokens: int

    @property
    def projections(self) -> int:
        """This rank's projected positions, counted in forward passes."""
        return sum(example.projected.forwards for example in self.examples)


class Feed:
    """A step with S loops takes micro-batches of up to `micro_batch_by_loops[S - 1]` rows."""

    def __init__(
        self,
        recipe: Recipe,
        rows: RowSource,
        split: BatchSplit,
        rank: int,
        micro_batch_by_loops: Sequence[int] = (),
    ) -> None:
        self._recipe = recipe
        self._rows = rows
        self._ranks = split.ranks
        self._rank = rank
        self._most_rows = micro_batch_by_loops or [split.micro] * recipe.loop.deepest

    @property
    def fullest_loops(self) -> list[int]:
        """For each size of micro-batch, the most loops that it is used with."""
        return list({rows: loops for loops, rows in enumerate(self._most_rows, 1)}.values())

    def _micro_batches(self, loops: int) -> list[Ints]:
        size = self._recipe.batch.size
        own_rows = size // self._ranks
        fewest = math.ceil(own_rows / self._most_rows[loops - 1])
        accumulation = next(each for each in count(fewest) if own_rows % each == 0)
        # A row's place in the batch sets its time. Dealing rows round-robin therefore gives
        # every micro-batch about the same number of masked positions.
        hands = self._ranks * accumulation
        return [np.arange(hand, size, hands) for hand in range(self._rank, hands, self._ranks)]

    def work(self, step: Step) -> Work:
        objective = self._recipe.objective
        size = self._recipe.batch.size
        first = (step.number - 1) * size
        everyone = np.arange(size)
        draws = Draws(self._recipe.seed, step=step.number, rows=everyone, batch_size=size)
        draws = objective.training_draws(draws)
        examples = [
            objective.example(self._rows.read(first + rows), replace(draws, rows=rows), step.moment)
            for rows in self._micro_batches(step.loops)
        ]
        tokens = objective.denominator(
            self._rows.corruptible_count(first + everyone),
            lambda: self._rows.read(first + everyone),
            draws,
        )
        return Work(step, examples, tokens=max(1, tokens))

    def rehearsal(self, loops: int) -> list[Example]:
        """Two micro-batches at most: the second shows the memory that accumulation takes."""
        start = Moment(progress=0.0, coin=0.5)
        examples = []
        for rows in self._micro_batches(loops)[:2]:
            draws = Draws(seed=0, step=0, rows=rows, batch_size=self._recipe.batch.size)
            examples.append(self._recipe.objective.example(self._rows.read(rows), draws, start))
        return examples

    def ahead(self, steps: Iterable[Step]) -> Iterator[Work]:
        with ThreadPoolExecutor(1, "feed") as thread:
            current: Future[Work] | None = None
            for step in steps:
                following = thread.submit(self.work, step)
                if current is not None:
                    yield current.result()
                current = following
            if current is not None:
                yield current.result()
