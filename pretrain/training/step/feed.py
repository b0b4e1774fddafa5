"""Each step's corrupted micro-batches for this rank, made one step ahead."""

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise

import numpy as np

from pretrain.data.batches import RowSource
from pretrain.draws import Draws, Ints
from pretrain.objectives.interface import Example, Moment
from pretrain.planning.schedule import Step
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
        """This rank's projected positions are counted in forward passes."""
        return sum(example.projected.forwards for example in self.examples)


@dataclass
class Feed:
    """A step with S loops takes micro-batches of up to `micro_batch_by_loops[S - 1]` rows."""

    recipe: Recipe
    rows: RowSource
    split: BatchSplit
    rank: int
    micro_batch_by_loops: Sequence[int] = ()

    def __post_init__(self) -> None:
        self._most_rows = self.micro_batch_by_loops or [self.split.micro] * self.recipe.loop.deepest

    @property
    def fullest_loops(self) -> list[int]:
        """These are the most loops that each size of micro-batch is used with."""
        return list({rows: loops for loops, rows in enumerate(self._most_rows, 1)}.values())

    def _micro_batches(self, loops: int) -> list[Ints]:
        size = self.recipe.batch.size
        ranks = self.split.ranks
        own_rows = size // ranks
        fewest = math.ceil(own_rows / self._most_rows[loops - 1])
        accumulation = next(each for each in count(fewest) if own_rows % each == 0)
        # A row's place in the batch sets its time. Dealing rows round-robin therefore gives
        # every micro-batch about the same number of masked positions.
        hands = ranks * accumulation
        return [np.arange(hand, size, hands) for hand in range(self.rank, hands, ranks)]

    def work(self, step: Step) -> Work:
        objective = self.recipe.objective
        size = self.recipe.batch.size
        first = (step.number - 1) * size
        everyone = np.arange(size)
        draws = Draws(self.recipe.seed, step=step.number, rows=everyone, batch_size=size)
        draws = objective.training_draws(draws)
        examples = [
            objective.example(self.rows.read(first + rows), replace(draws, rows=rows), step.moment)
            for rows in self._micro_batches(step.loops)
        ]
        tokens = objective.denominator(
            self.rows.corruptible_count(first + everyone),
            lambda: self.rows.read(first + everyone),
            draws,
        )
        return Work(step, examples, tokens=max(1, tokens))

    def rehearsal(self, loops: int) -> list[Example]:
        """Make two micro-batches at most: the second shows the memory that accumulation takes."""
        # The loss may be dearer later on.
        start = Moment(progress=self.recipe.objective.changes_at or 0.0, coin=0.5)
        examples = []
        for rows in self._micro_batches(loops)[:2]:
            draws = Draws(seed=0, step=0, rows=rows, batch_size=self.recipe.batch.size)
            examples.append(self.recipe.objective.example(self.rows.read(rows), draws, start))
        return examples

    def ahead(self, steps: Iterable[Step]) -> Iterator[Work]:
        with ThreadPoolExecutor(1, "feed") as thread:
            begun = (thread.submit(self.work, step) for step in steps)
            # Taking a pair begins the following step's work.
            for current, _ in pairwise(chain(begun, [None])):
                assert current is not None
                yield current.result()
