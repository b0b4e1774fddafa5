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


class Reshuffle(BaseModel):
    """A change of order. From `row` on, the order has this seed, and may have other weights.

    `taken` has the entries of each folder's stream that lie behind it, and `unread`
    those among them that were passed over.
    """

    row: int
    seed: int
    taken: list[int]
    unread: list[int] = []


class DataPosition(BaseModel):
    """A place in the order of rows that a seed gives, with any later reshuffles.

    Before a first reshuffle, a mixture takes each period's entries in a random order. That suits a
    sample of held-out rows, but a small folder's rows would repeat before its epoch is over. So a
    training run on a mixture begins with a reshuffle.
    """

    seed: int
    row: int = 0
    turns: list[Reshuffle] = []


class RowOrder:
    """An order of rows. Each folder has `counts` rows, and `slots` bound its share of a period."""

    def __init__(self, position: DataPosition, slots: Ints, counts: Sequence[int]) -> None:
        self._seed = position.seed
        self._reshuffles = position.turns
        self._slots = slots
        self._counts = counts
        self._period = lru_cache(2)(self._deal)

    def rows(self, numbers: Ints) -> tuple[Ints, Ints]:
        """Return each row number's folder and its row there."""
        sources, entries = self._entries(numbers)
        rows = np.empty_like(numbers)
        for source, count in enumerate(self._counts):
            epoch, place = np.divmod(entries[sources == source], count)
            # Each reshuffle permutes what was left of its epoch.
            for number, reshuffle in reversed(list(enumerate(self._reshuffles))):
                its_epoch, done = divmod(reshuffle.taken[source], count)
                left = (epoch == its_epoch) & (place >= done)
                key = (reshuffle.seed, "turn", number, source)
                place[left] = done + permute(place[left] - done, count - done, *key)
            rows[sources == source] = permute(place, count, self._seed, "order", source, epoch)
        return sources, rows

    def taken_before(self, row: int) -> list[int]:
        """Return where each folder's stream goes on without repeating an earlier row's entry."""
        shares = np.diff(self._slots)
        if not self._reshuffles:
            periods = -(-row // MIXTURE_PERIOD)
            return [row] if len(shares) == 1 else (periods * shares).tolist()
        reshuffle = self._reshuffles[-1]
        period, place = divmod(row - reshuffle.row, MIXTURE_PERIOD)
        sources, _ = self._period(period)
        begun = np.bincount(sources[:place], minlength=len(shares))
        return (reshuffle.taken + period * shares + begun).tolist()

    def _entries(self, numbers: Ints) -> tuple[Ints, Ints]:
        shares = np.diff(self._slots)
        reshuffle = self._reshuffles[-1] if self._reshuffles else None
        if len(shares) == 1:
            skipped = reshuffle.taken[0] - reshuffle.row if reshuffle else 0
            return np.zeros_like(numbers), numbers + skipped
        if reshuffle is None:
            period, place = np.divmod(numbers, MIXTURE_PERIOD)
            slot = permute(place, MIXTURE_PERIOD, self._seed, "mixture", period)
            sources = self._slots.searchsorted(slot, "right") - 1
            return sources, period * shares[sources] + slot - self._slots[sources]
        period, place = np.divmod(numbers - reshuffle.row, MIXTURE_PERIOD)
        sources, ranks = np.empty((2, len(numbers)), np.int64)
        for each in np.unique(period).tolist():
            within = period == each
            sources[within], ranks[within] = (part[place[within]] for part in self._period(each))
        return sources, np.array(reshuffle.taken)[sources] + period * shares[sources] + ranks

    def _deal(self, period: int) -> tuple[Ints, Ints]:
        """Return the folder of each row of a period, and how many of that folder's come before it.

        They are shuffled, or a row's place in the batch, and so its time, would tell its folder.
        """
        places = np.arange(MIXTURE_PERIOD)
        key = (self._reshuffles[-1].seed, "mixture", len(self._reshuffles), period)
        sources = self._slots.searchsorted(permute(places, MIXTURE_PERIOD, *key), "right") - 1
        ranks = np.empty_like(places)
        ranks[np.argsort(sources, kind="stable")] = places
        return sources, ranks - self._slots[sources]
