"""How text lies in a row. Training, sampling, scoring and the export all frame their rows here.

This file imports only numpy, so that an export can take it along.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int] | NDArray[np.integer[Any]]

# In place of an id, where a sampler is to write.
FREE = -1
# In place of an id, past the end of a row that is shorter than its batch.
ABSENT = -2

# The roles of a row's positions. FILLER is attended and scored, and PADDING is neither.
FRAME, GIVEN, TEXT, FILLER, PADDING = range(5)


class Row(NamedTuple):
    ids: NDArray[np.int64]
    roles: NDArray[np.int8]

    @classmethod
    def of(cls, *parts: tuple[int, Ids]) -> "Row":
        """Each part is a role, and the ids that have it."""
        ids = np.concatenate([own for _, own in parts], dtype=np.int64, casting="unsafe")
        roles = b"".join([bytes([role]) * len(own) for role, own in parts])
        return cls(ids, np.frombuffer(bytearray(roles), np.int8))


def before_stop(ids: Sequence[int], stops: Collection[int]) -> Sequence[int]:
    return list(takewhile(lambda token: token not in stops, ids))


@dataclass(frozen=True)
class RowLayout:
    """Rows of `length` tokens. What is *given* is shown clean, and the *text* is predicted."""

    length: int
    bos: int
    eos: int
    pad: int

    # What follows a prompt. It is tokenized with the prompt, since a token may span the two.
    prompt_end: ClassVar[str] = ""
    has_bos: ClassVar[bool] = False
    has_closing_eos: ClassVar[bool] = False
    has_padding: ClassVar[bool] = False
    # Whether an EOS ends the row's text.
    has_end: ClassVar[bool] = False
    # Whether a row asks something, and only its answers are predicted.
    has_answers: ClassVar[bool] = False

    @property
    def opening(self) -> list[int]:
        return [self.bos] if self.has_bos else []

    @property
    def room(self) -> int:
        """The positions inside the frame."""
        return self.length - len(self.opening) - int(self.has_closing_eos)

    @property
    def closed_room(self) -> int:
        """The most tokens that `closed_row` takes."""
        return self.length - len(self.opening) - 1

    @property
    def context_window(self) -> int:
        """The most tokens, besides BOS, after which a causal model has learned to go on."""
        return self.room - 1

    def opened(self, ids: list[int]) -> list[int]:
        """Put the row's opening before the ids, unless they have it."""
        return ids if ids[: len(self.opening)] == self.opening else [*self.opening, *ids]

    def lead(self, given: Ids) -> list[int]:
        """Return what `row` puts before what is given, besides the opening."""
        return []

    def row(self, given: Ids, text: Ids) -> Row:
        """Lay a row out as training does. What does not fit is cut off the end."""
        raise NotImplementedError

    def closed_row(self, given: Ids, text: Ids) -> Row:
        """The row ends with this text. A diffusion model has only ever seen EOS at a row's edge."""
        return Row.of((FRAME, self.opening), (GIVEN, given), (TEXT, text), (FRAME, [self.eos]))

    def open_row(self, given: Ids) -> Row:
        """All the room after what is given is FREE."""
        return self.row(given, [FREE] * (self.room - len(given)))

    def until_end(self, ids: Sequence[int]) -> Sequence[int]:
        return before_stop(ids, [self.eos])

    def text_of(self, ids: Sequence[int]) -> Sequence[int]:
        """Return a row without its frame, filler and padding."""
        return self.until_end(ids[len(self.opening) :])


class Packed(RowLayout):
    """BOS, a stretch of the stream of documents, and EOS."""

    has_bos = True
    has_closing_eos = True

    def row(self, given: Ids, text: Ids) -> Row:
        return self.closed_row(given, text[: self.room - len(given)])

    def text_of(self, ids: Sequence[int]) -> Sequence[int]:
        """An EOS inside the row lies between two documents."""
        return ids[1:-1]


class Padded(RowLayout):
    """BOS, one document with its EOS, and padding."""

    has_bos = True
    has_padding = True
    has_end = True

    def row(self, given: Ids, text: Ids) -> Row:
        text = text[: self.room - len(given)]
        padding = np.full(self.room - len(given) - len(text), self.pad)
        return Row.of((FRAME, self.opening), (GIVEN, given), (TEXT, text), (PADDING, padding))


class Prompted(RowLayout):
    """A prompt with its newline, the answer with its EOS, and more EOS as filler."""

    prompt_end = "\n"
    has_end = True
    has_answers = True

    def row(self, given: Ids, text: Ids) -> Row:
        given = given[: self.length]
        text = text[: self.length - len(given)]
        left = self.length - len(given) - len(text)
        is_ended = len(text) > 0 and text[-1] == self.eos
        end = [self.eos] if left and not is_ended else []
        filler = np.full(left - len(end), self.eos)
        row = Row.of((GIVEN, given), (TEXT, text), (TEXT, end), (FILLER, filler))
        # A causal model cannot predict a row's first token, so no model is asked to.
        row.roles[0] = GIVEN
        return row

    def closed_row(self, given: Ids, text: Ids) -> Row:
        """The filler is predicted too. Shown clean, it would give the answer's length away."""
        return self.row(given, text)


@dataclass(frozen=True)
class Chat(Prompted):
    """The template's tokens that ask for an answer, the answer with its stop, and EOS as filler.

    `closing` is what the template ends an answer with, for a text that comes without it.
    """

    closing: Sequence[int] = ()

    prompt_end = ""

    @property
    def closed_room(self) -> int:
        return super().closed_room - len(self.closing)

    def row(self, given: Ids, text: Ids) -> Row:
        """The answer has its own stop, so any EOS after it is filler."""
        row = super().row(given, text)
        row.roles[len(given) + len(text) :] = FILLER
        return row

    def closed_row(self, given: Ids, text: Ids) -> Row:
        return self.row(given, [*text, *self.closing])

    def conversation(self, ids: Ids, is_answer: Ids) -> Row:
        """A document of version 0.3.0 has several answers, and text after the last."""
        answered = np.flatnonzero(is_answer)
        first = answered[0]
        row = self.row(given=ids[:first], text=ids[first : answered[-1] + 1])
        between = np.setdiff1d(np.arange(min(answered[-1], self.length)), answered)
        row.roles[between] = GIVEN
        return row


class Fixed(RowLayout):
    """One grid. What is given, if anything, is the same grid with its blanks."""

    def row(self, given: Ids, text: Ids) -> Row:
        row = Row.of((TEXT, text))
        if len(given):
            row.roles[row.ids == given] = GIVEN
        return row

    def closed_row(self, given: Ids, text: Ids) -> Row:
        return Row.of((GIVEN, given), (TEXT, text))

    def open_row(self, given: Ids) -> Row:
        return self.closed_row(given, [FREE] * (self.room - len(given)))

    def text_of(self, ids: Sequence[int]) -> Sequence[int]:
        return ids


class Unframed(RowLayout):
    """Text as an imported model saw it: any stretch of the stream, with no frame."""

    @property
    def context_window(self) -> int:
        return self.length

    def row(self, given: Ids, text: Ids) -> Row:
        """The first token cannot be predicted, so with nothing given it is BOS."""
        given = [*self.lead(given), *given][: self.length]
        return Row.of((GIVEN, given), (TEXT, text[: self.length - len(given)]))

    def lead(self, given: Ids) -> list[int]:
        return [] if len(given) and given[0] != FREE else [self.bos]

    def text_of(self, ids: Sequence[int]) -> Sequence[int]:
        return ids[1:] if ids[0] == self.bos else ids


LAYOUTS: dict[str, type[RowLayout]] = {
    "packed": Packed,
    "padded": Padded,
    "prompted": Prompted,
    "chat": Chat,
    "fixed": Fixed,
}


def attended_positions(
    rows: NDArray[np.int64], trained_lengths: Sequence[int], u: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Choose the lengths of padded rows [B, L], which a diffusion model must be told.

    Each row takes the quantile u [B] of those sorted `trained_lengths` that reach past what is
    given. Where none does, the row is attended whole.
    """
    positions = np.arange(rows.shape[1])
    lengths = np.array(trained_lengths)
    last_given = np.where(rows == FREE, 0, positions).max(1)
    too_short = np.searchsorted(lengths, last_given + 2)
    picked = too_short + (u * (len(lengths) - too_short)).astype(int)
    return positions < np.append(lengths, rows.shape[1])[picked, None]
