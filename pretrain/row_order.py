"""The order of a run's rows: which folder row number n comes from, and which row of it.

Each folder is an endless stream, shuffled anew in each epoch. Row n takes one of those streams'
entries, and no entry is taken twice.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from pydantic import BaseModel

from pretrain.draws import Ints, permute

# A mixture holds its weights exactly, to one row, within each run of this many rows.
MIXTURE_PERIOD = 2**16


class Turn(BaseModel):
    """From `row` on, the order has this seed, and may have other weights.

    `taken` has the entries of each folder's stream that lie behind it, and `unread`
    those among them that were passed over.
    """

    row: int
    seed: int
    taken: list[int]
    unread: list[int] = []


class Position(BaseModel):
    """A place in the order of rows that a seed gives, with any later turns.

    Before a first turn, a mixture takes each period's entries in a random order. That suits a
    sample of held-out rows, but a small folder's rows would repeat before its epoch is over. So a
    training run on a mixture begins with a turn.
    """

    seed: int
    row: int = 0
    turns: list[Turn] = []


class Order:
    """`slots` are the bounds of the folders' shares of a period, and `counts` their rows."""

    def __init__(self, position: Position, slots: Ints, counts: Sequence[int]) -> None:
        self._seed = position.seed
        self._turns = position.turns
        self._slots = slots
        self._counts = counts
        self._period = lru_cache(2)(self._deal)

    def rows(self, numbers: Ints) -> tuple[Ints, Ints]:
        """For each row number, its folder and its row there."""
        sources, entries = self._entries(numbers)
        rows = np.empty_like(numbers)
        for source, count in enumerate(self._counts):
            epoch, place = np.divmod(entries[sources == source], count)
            # Each turn shuffles what was left of its epoch.
            for number, turn in reversed(list(enumerate(self._turns))):
                its_epoch, done = divmod(turn.taken[source], count)
                left = (epoch == its_epoch) & (place >= done)
                key = (turn.seed, "turn", number, source)
                place[left] = done + permute(place[left] - done, count - done, *key)
            rows[sources == source] = permute(place, count, self._seed, "order", source, epoch)
        return sources, rows

    def taken_before(self, row: int) -> list[int]:
        """For each folder, where its stream goes on without repeating an earlier row's entry."""
        shares = np.diff(self._slots)
        if not self._turns:
            periods = -(-row // MIXTURE_PERIOD)
            return [row] if len(shares) == 1 else (periods * shares).tolist()
        turn = self._turns[-1]
        period, place = divmod(row - turn.row, MIXTURE_PERIOD)
        sources, _ = self._period(period)
        begun = np.bincount(sources[:place], minlength=len(shares))
        return (turn.taken + period * shares + begun).tolist()

    def _entries(self, numbers: Ints) -> tuple[Ints, Ints]:
        shares = np.diff(self._slots)
        turn = self._turns[-1] if self._turns else None
        if len(shares) == 1:
            skipped = turn.taken[0] - turn.row if turn else 0
            return np.zeros_like(numbers), numbers + skipped
        if turn is None:
            period, place = np.divmod(numbers, MIXTURE_PERIOD)
            slot = permute(place, MIXTURE_PERIOD, self._seed, "mixture", period)
            sources = self._slots.searchsorted(slot, "right") - 1
            return sources, period * shares[sources] + slot - self._slots[sources]
        period, place = np.divmod(numbers - turn.row, MIXTURE_PERIOD)
        sources, ranks = np.empty((2, len(numbers)), np.int64)
        for each in np.unique(period).tolist():
            within = period == each
            sources[within], ranks[within] = (part[place[within]] for part in self._period(each))
        return sources, np.array(turn.taken)[sources] + period * shares[sources] + ranks

    def _deal(self, period: int) -> tuple[Ints, Ints]:
        """For each row of a period after the last turn: its folder, and that folder's rows before.

        They are shuffled, or a row's place in the batch, and so its time, would tell its folder.
        """
        places = np.arange(MIXTURE_PERIOD)
        key = (self._turns[-1].seed, "mixture", len(self._turns), period)
        sources = self._slots.searchsorted(permute(places, MIXTURE_PERIOD, *key), "right") - 1
        ranks = np.empty_like(places)
        ranks[np.argsort(sources, kind="stable")] = places
        return sources, ranks - self._slots[sources]
