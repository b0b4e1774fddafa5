"""Keeping the paragraphs of plain text on one side of the split.

A passage holds several paragraphs, so its hash does not keep copies of a paragraph together. Each
task therefore lists its paragraphs, and the last step gives back to training the held-out passages
that repeat training text. If too few would remain, each paragraph's own hash decides instead. That
is the second choice, because it holds out text without its context.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from data_pipeline.shards import Bools, offsets_of
from data_pipeline.sources.records import Record
from data_pipeline.stored import replacing
from data_pipeline.windows import BASE, Hashes, HashSearch

Ints = NDArray[np.int64]

# In bytes. Shorter ones, such as headings, recur in any text, and are passed over.
SHORTEST_PARAGRAPH = 32
# Where blank lines are further apart than this, each line is a paragraph.
LONGEST_PARAGRAPH = 1900
_WORD_BYTES = 8
_SAMPLED_WORDS = 8


@dataclass(frozen=True)
class Paragraphs:
    """Paragraph i is text[starts[i] : ends[i]], and lies in passage number passages[i].

    Those of many passages are found at once, since a loop over them would slow `prepare`.
    """

    text: bytes
    passages: Ints
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, passages: Sequence[bytes]) -> "Paragraphs":
        """Find the paragraphs, without the white space around them."""
        text = b"".join(passages)
        content = np.frombuffer(text, np.uint8)
        passage_ends = offsets_of(list(map(len, passages)))[1:]
        ends_line = content == ord("\n")
        ends_line[passage_ends - 1] = True
        bounds = np.concatenate([[0], np.flatnonzero(ends_line) + 1])
        starts, ends = _stripped(content, starts=bounds[:-1].copy(), ends=bounds[1:].copy())

        lines = np.flatnonzero(starts < ends)
        starts = starts[lines]
        ends = ends[lines]
        owners = passage_ends.searchsorted(starts, side="right")
        follows_blank_line = np.diff(lines, prepend=-2) > 1
        opens = follows_blank_line | (np.diff(owners, prepend=-1) > 0)
        is_too_long = ends[np.roll(opens, -1)] - starts[opens] > LONGEST_PARAGRAPH
        opens |= is_too_long[opens.cumsum() - 1]

        ends = ends[np.roll(opens, -1)]
        starts = starts[opens]
        kept = ends - starts >= SHORTEST_PARAGRAPH
        return cls(text, passages=owners[opens][kept], starts=starts[kept], ends=ends[kept])

    @property
    def sizes(self) -> Ints:
        return self.ends - self.starts

    def hashes(self) -> Hashes:
        """Hash each one's size and 64 evenly spread bytes. Near copies may count as copies."""
        places = max(len(self.text) - _WORD_BYTES + 1, 0)
        word_at = np.ndarray(places, "<u8", self.text, strides=(1,))
        room = self.sizes - _WORD_BYTES
        hashes = self.sizes.astype(np.uint64)
        for number in range(_SAMPLED_WORDS):
            hashes ^= word_at[self.starts + room * number // (_SAMPLED_WORDS - 1)]
            hashes *= np.uint64(BASE)
            hashes ^= hashes >> np.uint64(32)
        return hashes


def _stripped(content: NDArray[np.uint8], *, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Move each line's bounds inward, past spaces and control characters."""
    for bounds, step, inside in ((ends, -1, -1), (starts, 1, 0)):
        moving = np.flatnonzero(starts < ends)
        while len(moving := moving[content[bounds[moving] + inside] <= ord(" ")]):
            bounds[moving] += step
            moving = moving[starts[moving] < ends[moving]]
    return starts, ends


# What the hash that decides the split is taken of.
Unit = Literal["passage", "paragraph"]

# The share of a held-out passage that may be training text.
MOST_REPEATED = 0.05
ENOUGH_HELD_OUT_BYTES = 2**20
_AT_ONCE = 2**20
# A held-out paragraph: its document, the share of that document that it makes up, and its size.
_HELD_OUT = np.dtype([("document", "i8"), ("hash", "u8"), ("share", "f8"), ("bytes", "i8")])


class Passage(Record):
    """A record that was cut from plain text by its length."""


def divide_passages(
    records: Sequence[Record], held_out: Bools, fraction: float
) -> tuple[list[Record], Bools]:
    """Cut each passage wherever its paragraphs change sides."""
    divided: list[tuple[Record, bool]] = []
    for record, side in zip(records, held_out.tolist(), strict=True):
        divided += _runs(record.text, fraction) if isinstance(record, Passage) else [(record, side)]
    return [record for record, _ in divided], np.array([side for _, side in divided], np.bool_)


def _runs(text: bytes, fraction: float) -> list[tuple[Record, bool]]:
    """Text that is too short for a paragraph goes with the one before it, or with the first."""
    paragraphs = Paragraphs.of([text])
    cuts = []
    sides: list[bool] = []
    for start, end in zip(paragraphs.starts.tolist(), paragraphs.ends.tolist(), strict=True):
        side = zlib.crc32(text[start:end]) < fraction * 2**32
        if not sides or side != sides[-1]:
            cuts.append(text.rfind(b"\n", 0, start) + 1)
            sides.append(side)
    runs = [Record(text[start:end]) for start, end in pairwise([0, *cuts[1:], len(text)])]
    return list(zip(runs, sides or [False], strict=True))


class ParagraphLists:
    """The two files in which one task lists its paragraphs."""

    def __init__(self, receipt: Path) -> None:
        self.training = receipt.with_suffix(".training")
        self.held_out = receipt.with_suffix(".held-out")

    @property
    def exist(self) -> bool:
        return self.training.exists() and self.held_out.exists()

    @contextmanager
    def writing(self) -> Iterator["ListWriter"]:
        with (
            replacing(self.training) as training,
            replacing(self.held_out) as held_out,
            training.open("wb") as training_file,
            held_out.open("wb") as held_out_file,
        ):
            yield ListWriter(training_file, held_out_file)

    def training_hashes(self) -> Iterator[Hashes]:
        with self.training.open("rb") as file:
            while len(hashes := np.fromfile(file, np.uint64, _AT_ONCE)):
                yield hashes


class ListWriter:
    def __init__(self, training: BinaryIO, held_out: BinaryIO) -> None:
        self._training = training
        self._held_out = held_out
        self._documents = 0

    def add(self, records: Sequence[Record], *, training: Bools, held_out: Bools) -> None:
        """List the paragraphs of each split. Held-out ones are numbered as in their shards."""
        passages = [each.text for each in compress(records, training) if isinstance(each, Passage)]
        self._training.write(Paragraphs.of(passages).hashes().tobytes())
        documents = list(compress(records, held_out))
        numbers = np.flatnonzero([isinstance(each, Passage) for each in documents])
        paragraphs = Paragraphs.of([documents[number].text for number in numbers])
        owners = numbers[paragraphs.passages]
        shares = paragraphs.sizes / np.array([each.size for each in documents])[owners]
        columns = [self._documents + owners, paragraphs.hashes(), shares, paragraphs.sizes]
        self._held_out.write(np.rec.fromarrays(columns, _HELD_OUT).tobytes())
        self._documents += len(documents)


def repeating_passages(lists: Sequence[ParagraphLists], documents: Sequence[int]) -> Bools | None:
    """Return which held-out documents repeat training text, or None if too little would be left.

    `documents` has each task's count of held-out documents.
    """
    if not sum(documents):
        # The last document would be held out instead, whatever it repeats.
        return None if _repeats_much(lists) else np.zeros(0, bool)
    by_task = [np.fromfile(task.held_out, _HELD_OUT) for task in lists]
    for own, first in zip(by_task, offsets_of(documents), strict=False):
        own["document"] += first
    held_out = np.concatenate(by_task)
    owners = held_out["document"]
    search = HashSearch(held_out["hash"])
    in_training = np.zeros(len(search.distinct), bool)
    for task in lists:
        for training in task.training_hashes():
            _, places = search.find(training)
            in_training[places] = True
    repeating = np.zeros(sum(documents), bool)
    while True:
        shares = held_out["share"] * in_training[search.places]
        found = np.bincount(owners, weights=shares, minlength=len(repeating)) > MOST_REPEATED
        if np.array_equal(found, repeating):
            break
        repeating = found
        # These are training text from now on.
        in_training[search.places[repeating[owners]]] = True
    left = held_out["bytes"][~repeating[owners]].sum()
    return None if left < min(held_out["bytes"].sum() / 2, ENOUGH_HELD_OUT_BYTES) else repeating


def _repeats_much(lists: Sequence[ParagraphLists]) -> bool:
    """Judge by the start of the text, which is all of a corpus that is this small."""
    hashes = next(lists[0].training_hashes(), np.zeros(0, np.uint64))
    return len(np.unique(hashes)) < (1 - MOST_REPEATED) * len(hashes)
