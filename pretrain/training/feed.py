"""Each step's corrupted micro-batches for this rank, made one step ahead."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pretrain.batches import RowSource
from pretrain.draws import Draws
from pretrain.objectives.interface import Example, Moment
from pretrain.recipe.deepspeed_config import BatchSplit
from pretrain.recipe.plan import Step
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
    def __init__(self, recipe: Recipe, rows: RowSource, split: BatchSplit, rank: int) -> None:
        self._recipe, self._rows = recipe, rows
        # A row's place in the batch sets its time. Dealing rows round-robin therefore gives
        # every micro-batch about the same number of masked positions.
        hands = split.ranks * split.accumulation
        self._micro_batches = [
            np.arange(hand, recipe.batch.size, hands) for hand in range(rank, hands, split.ranks)
        ]

    def work(self, step: Step) -> Work:
        recipe, size = self._recipe, self._recipe.batch.size
        first = (step.number - 1) * size
        examples = [
            recipe.objective.example(
                self._rows.read(first + rows),
                Draws(recipe.seed, step.number, rows, size),
                step.moment,
            )
            for rows in self._micro_batches
        ]
        everyone = np.arange(size)
        tokens = recipe.objective.denominator(
            self._rows.corruptible_count(first + everyone),
            lambda: self._rows.read(first + everyone),
            Draws(recipe.seed, step.number, everyone, size),
        )
        return Work(step, examples, max(1, tokens))

    def rehearsal(self) -> list[Example]:
        """Two micro-batches at most: the second shows the memory that accumulation takes."""
        recipe, size = self._recipe, self._recipe.batch.size
        return [
            recipe.objective.example(
                self._rows.read(rows), Draws(0, 0, rows, size), Moment(0.0, 0.5)
            )
            for rows in self._micro_batches[:2]
        ]

    def ahead(self, steps: Iterable[Step]) -> Iterator[Work]:
        with ThreadPoolExecutor(1, "feed") as thread:
            ready: Future[Work] | None = None
            for step in steps:
                ready, current = thread.submit(self.work, step), ready
                if current is not None:
                    yield current.result()
            if ready is not None:
                yield ready.result()
