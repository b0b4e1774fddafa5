"""Read a split across its shards, and refuse those that differ from the manifest."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from operator import methodcaller
from pathlib import Path
from typing import TypeVar

import numpy as np

from data_pipeline.manifest import MANIFEST, Manifest, SplitInfo
from data_pipeline.shards import (
    Array,
    Documents,
    RewrittenError,
    RowReader,
    content_problem,
    damaged,
    offsets_of,
    read_shard,
    shard_problem,
)
from data_pipeline.stored import fingerprint

T = TypeVar("T")

# For work that goes through whole shards. Rows are read without a mapping.
_MAPPED_SHARDS = 8


class Split:
    """Random access to a split, as documents or as one stream. Shards open on first use."""

    def __init__(self, folder: Path, info: SplitInfo) -> None:
        self.folder = folder
        self.info = info
        for number in range(len(info.shards)):
            self.check_size(number)
        if info != SplitInfo.of(info.shards):
            raise damaged(f"the totals in {folder / MANIFEST} are not those of its shards")
        self._first_token = offsets_of([shard.tokens for shard in info.shards])
        self._first_document = offsets_of([shard.documents for shard in info.shards])
        self.shard = lru_cache(maxsize=_MAPPED_SHARDS)(self._open)
        self._readers: dict[int, RowReader] = {}

    def _open(self, number: int) -> Documents:
        self.check_size(number)
        return read_shard(self.path(number))

    def shards(self) -> Iterator[Documents]:
        return map(self.shard, range(len(self.info.shards)))

    def path(self, number: int) -> Path:
        return self.folder / self.info.shards[number].file

    def check_size(self, number: int) -> None:
        if problem := shard_problem(self.folder, self.info.shards[number], read=False):
            raise damaged(problem)

    def check(self, number: int) -> None:
        if problem := shard_problem(self.folder, self.info.shards[number], read=True):
            raise damaged(problem)

    def _read(self, number: int, read: Callable[[RowReader], T]) -> T:
        if number not in self._readers:
            self._readers[number] = self._open(number).for_rows()
        try:
            return read(self._readers[number])
        except RewrittenError:
            self.check(number)
            del self._readers[number]
            return self._read(number, read)

    def shards_of_documents(self, indices: Array) -> set[int]:
        numbers = self._first_document.searchsorted(indices, side="right") - 1
        return set(numbers.tolist())

    def shards_of_windows(self, starts: Array, length: int) -> set[int]:
        """Return the shards that hold any of the `length` tokens from each of the `starts`."""
        firsts = self._first_token.searchsorted(starts, side="right") - 1
        ends = self._first_token.searchsorted(starts + length - 1, side="right")
        numbers: set[int] = set()
        for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
            numbers.update(range(first, end))
        return numbers

    def document(self, index: int) -> tuple[Array, int]:
        """Return a document's ids, and how many of them are its prompt."""
        number, row = self._place(index)
        return self._read(number, lambda reader: reader.document(row))

    def answers(self, index: int) -> Array:
        """Return for each of a chat's ids whether the assistant says it."""
        number, row = self._place(index)
        return self._read(number, lambda reader: reader.answers(row))

    def _place(self, index: int) -> tuple[int, int]:
        """Return a document's shard, and its row there."""
        number = int(self._first_document.searchsorted(index, side="right")) - 1
        return number, index - int(self._first_document[number])

    def read_into(self, out: Array, start: int) -> None:
        """Fill `out` with the stream's tokens from position `start`, across shards."""
        number = int(self._first_token.searchsorted(start, side="right")) - 1
        start -= int(self._first_token[number])
        while len(out):
            piece = self._read(number, methodcaller("tokens", start, len(out)))
            out[: len(piece)] = piece
            out = out[len(piece) :]
            number += 1
            start = 0


class CheckedSplit(Split):
    """Reads no byte of a shard before all of that shard has been checked.

    `sound` has the numbers of the checked shards. Processes that share the checking add to it.
    """

    def __init__(self, folder: Path, info: SplitInfo, vocab_size: int) -> None:
        super().__init__(folder, info)
        self.sound: set[int] = set()
        self._vocab_size = vocab_size

    @staticmethod
    def of(folder: Path, manifest: Manifest, name: str) -> "CheckedSplit":
        return CheckedSplit(folder, manifest.splits[name], manifest.tokenizer.vocab_size)

    def check(self, number: int) -> None:
        if problem := content_problem(self.folder, self.info.shards[number], self._vocab_size):
            raise damaged(problem)

    def _open(self, number: int) -> Documents:
        if number not in self.sound:
            self.check(number)
            self.sound.add(number)
        return super()._open(number)


class Selection(CheckedSplit):
    """A split without the documents whose indices are `left_out`. The files stay as they are.

    `info` describes what is kept, so its checksums name the selection and are not the files'.
    """

    def __init__(self, whole: CheckedSplit, left_out: Array) -> None:
        is_kept = np.ones(whole.info.documents, bool)
        is_kept[left_out] = False
        starts = offsets_of([shard.documents for shard in whole.info.shards])
        self.left_out = left_out
        self._whole = whole
        self._kept = np.split(is_kept, starts[1:-1])
        shards = []
        for number, shard in enumerate(whole.info.shards):
            kept = self._kept[number]
            if not kept.all():
                documents = whole.shard(number)
                changes = {
                    "documents": int(kept.sum()),
                    "tokens": int(documents.lengths[kept].sum()),
                    "text_bytes": int(documents.text_bytes[kept].sum()),
                    "sha256": fingerprint([shard.sha256, np.flatnonzero(~kept).tolist()]),
                }
                shard = shard.model_copy(update=changes)
            shards.append(shard)
        super().__init__(whole.folder, SplitInfo.of(shards), whole._vocab_size)
        self.sound = whole.sound

    def check(self, number: int) -> None:
        self._whole.check(number)

    def _open(self, number: int) -> Documents:
        documents = self._whole._open(number)
        kept = self._kept[number]
        return documents if kept.all() else documents.select(kept)
