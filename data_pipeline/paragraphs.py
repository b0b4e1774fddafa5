"""Keeping the paragraphs of plain text on one side of the split.

A passage holds several paragraphs, so its hash does not keep copies of a paragraph together. Each
task therefore lists its paragraphs, and the last step gives back to training the held-out passages
that repeat training text. If too few would remain, each paragraph's own hash decides instead. That
is the second choice, because it holds out text without its context.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import compress
from operator import add
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.typing import NDArray

from data_pipeline.shards import offsets_of
from data_pipeline.sources.records import Record
from data_pipeline.sources.text import SHORTEST_PASSAGE
from data_pipeline.stored import replacing
from data_pipeline.windows import Hashes, Wanted

# What the hash that decides the split is taken of.
Unit = Literal["passage", "paragraph"]
Bools = NDArray[np.bool_]

# In bytes. Shorter ones, such as headings, recur in any text.
SHORTEST_PARAGRAPH = 32
# The share of a held-out passage that may be training text.
MOST_REPEATED = 0.05
ENOUGH_HELD_OUT_BYTES = 2**20
_AT_ONCE = 2**20
_BLANK_LINE = re.compile(rb"(\n[ \t]*\n)")
_HELD_OUT = np.dtype([("document", np.int64), ("hash", np.uint64), ("bytes", np.int64)])


class Passage(Record):
    """A record that was cut from plain text by its length."""


def _paragraphs(text: bytes) -> list[bytes]:
    """Joined, they are the text again. Where blank lines are far apart, a line is a paragraph."""
    parts = [*_BLANK_LINE.split(text), b""]
    paragraphs: list[bytes] = []
    for block in map(add, parts[::2], parts[1::2]):
        paragraphs += [block] if len(block) < SHORTEST_PASSAGE else block.splitlines(keepends=True)
    return paragraphs


def _measure(paragraphs: Sequence[bytes]) -> tuple[Hashes, NDArray[np.int64]]:
    """Their hashes and sizes, without the white space around them. Two checksums are fast."""
    bare = list(map(bytes.strip, paragraphs))
    high = np.fromiter(map(zlib.crc32, bare), np.uint64)
    low = np.fromiter(map(zlib.adler32, bare), np.uint64)
    return high << np.uint64(32) | low, np.fromiter(map(len, bare), np.int64)


def divide_passages(
    records: Sequence[Record], held_out: Bools, fraction: float
) -> tuple[list[Record], Bools]:
    """With each passage cut wherever its paragraphs change sides."""
    divided: list[tuple[Record, bool]] = []
    for record, side in zip(records, held_out.tolist(), strict=True):
        divided += _runs(record.text, fraction) if isinstance(record, Passage) else [(record, side)]
    return [record for record, _ in divided], np.array([side for _, side in divided], np.bool_)


def _runs(text: bytes, fraction: float) -> list[tuple[Record, bool]]:
    """A short paragraph goes with the one before it, or with the first long one."""
    paragraphs = _paragraphs(text)
    hashes, sizes = _measure(paragraphs)
    long = np.flatnonzero(sizes >= SHORTEST_PARAGRAPH)
    if not len(long):
        return [(Record(text), False)]
    sides = hashes[long] / 2**64 < fraction
    firsts = np.flatnonzero(np.diff(sides, prepend=~sides[0]))
    cuts = [0, *long[firsts[1:]].tolist(), len(paragraphs)]
    return [
        (Record(b"".join(paragraphs[cuts[run] : cuts[run + 1]])), side)
        for run, side in enumerate(sides[firsts].tolist())
    ]


@dataclass(frozen=True)
class Lists:
    """The two files in which one task lists its paragraphs."""

    training: Path
    held_out: Path

    @classmethod
    def at(cls, prefix: Path) -> "Lists":
        return cls(prefix.with_suffix(".training"), prefix.with_suffix(".held-out"))

    @property
    def exist(self) -> bool:
        return self.training.exists() and self.held_out.exists()

    @contextmanager
    def writing(self) -> Iterator["ListWriter"]:
        with ExitStack() as stack:
            training, held_out = (
                stack.enter_context(stack.enter_context(replacing(path)).open("wb"))
                for path in (self.training, self.held_out)
            )
            yield ListWriter(training, held_out)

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
        """The records that went to each split. Held-out ones are numbered as in their shards."""
        paragraphs = []
        for record in compress(records, training):
            if isinstance(record, Passage):
                paragraphs += _paragraphs(record.text)
        hashes, sizes = _measure(paragraphs)
        self._training.write(hashes[sizes >= SHORTEST_PARAGRAPH].tobytes())
        for record in compress(records, held_out):
            if isinstance(record, Passage):
                hashes, sizes = _measure(_paragraphs(record.text))
                owners = np.full(len(sizes), self._documents)
                rows = np.rec.fromarrays([owners, hashes, sizes], _HELD_OUT)
                self._held_out.write(rows.tobytes())
            self._documents += 1


def repeating_passages(lists: Sequence[Lists], documents: Sequence[int]) -> Bools | None:
    """Which held-out documents repeat training text. None if too little would be left.

    `documents` has each task's count of held-out documents.
    """
    rows = [np.fromfile(own.held_out, _HELD_OUT) for own in lists]
    for own, first in zip(rows, offsets_of(documents), strict=False):
        own["document"] += first
    owners, hashes, sizes = (np.concatenate(rows)[name] for name in ("document", "hash", "bytes"))
    if not sum(documents):
        # The last document will be held out instead, whatever it repeats.
        return None if _repeats_much(lists) else np.zeros(0, bool)
    wanted = Wanted(hashes)
    for task in lists:
        for training in task.training_hashes():
            wanted.mark(training)
    lengths = np.bincount(owners, weights=sizes, minlength=sum(documents))
    repeating = np.zeros(len(lengths), bool)
    while True:
        repeated = np.bincount(owners, weights=sizes * wanted.each_was_seen, minlength=len(lengths))
        found = repeated > MOST_REPEATED * lengths
        if np.array_equal(found, repeating):
            break
        repeating = found
        # These are training text from now on.
        wanted.mark(hashes[repeating[owners] & (sizes >= SHORTEST_PARAGRAPH)])
    left = lengths[~repeating].sum()
    return None if left < min(lengths.sum() / 2, ENOUGH_HELD_OUT_BYTES) else repeating


def _repeats_much(lists: Sequence[Lists]) -> bool:
    """By the start of the text, which is all of a corpus that is this small."""
    hashes = next(lists[0].training_hashes(), np.zeros(0, np.uint64))
    return len(np.unique(hashes)) < (1 - MOST_REPEATED) * len(hashes)
