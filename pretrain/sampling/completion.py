"""A limit on the tokens that a sample adds to its prompt, which may lie past the model's row."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pretrain.data.layouts import ABSENT, FREE, RowLayout, before_stop
from pretrain.draws import Ints
from pretrain.network.config import Pattern


@dataclass
class Completion:
    """One sample, as it grows by a row at a time. `given` is its prompt, with any gaps FREE.

    A model that writes from left to right goes on in a new row, after the last half of the old.
    """

    layout: RowLayout
    pattern: Pattern
    given: list[int]
    most_new: int
    stops: Sequence[int] = ()
    has_any_length: bool = False
    new: list[int] = field(default_factory=list)

    @property
    def is_done(self) -> bool:
        has_ended = any(token in self.stops for token in self.new)
        return has_ended or len(self.new) >= self.most_new

    @property
    def _context(self) -> list[int]:
        if not self.new:
            return self.given
        return [*self.given, *self.new][-max(1, self.layout.room // 2) :]

    def next_row(self) -> Ints:
        """A model that sees the whole row must write all of it, if it knows only one length."""
        row = self.layout.open_row(self._context).ids
        end = len(self.layout.opening) + len(self._context) + self.most_new - len(self.new)
        if self.pattern.kind != "full":
            size = self.pattern.noisy_length
            row[-(-end // size) * size :] = self.layout.eos
        elif self.has_any_length:
            row[end:] = ABSENT
        return row

    def take(self, row: list[int]) -> None:
        """Take the new tokens from the filled `next_row`."""
        inside = row[len(self.layout.opening) :][: self.layout.room]
        known = len(self._context)
        if not self.new:
            self.given = inside[:known]
        self.new = [*self.new, *inside[known:]][: self.most_new]
        del self.new[len(before_stop(self.new, self.stops)) + 1 :]

    @property
    def ids(self) -> list[int]:
        closing = [self.layout.eos] if self.layout.has_closing_eos else []
        return [*self.layout.opening, *self.given, *self.new, *closing]


def given_in(row: Ints, layout: RowLayout) -> list[int]:
    """Return what an open row holds before the free positions at its end."""
    inside = row[len(layout.opening) :][: layout.room]
    return inside[: np.flatnonzero(inside != FREE).max(initial=-1) + 1].tolist()
