"""Read a split across its shards, and refuse those that differ from the manifest."""

from collections.abc import Iterator
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from data_pipeline.manifest import MANIFEST, SplitInfo, read_manifest
from data_pipeline.shards import (
    Array,
    Documents,
    ShardFile,
    content_problem,
    damaged,
    offsets_of,
    read_shard,
    shard_problem,
)
from data_pipeline.stored import fingerprint

# For work that goes through whole shards. Rows are read without a mapping.
_MAPPED_SHARDS = 8


class Split:
    """Random access to a split, as documents or as one stream.

    It reads no byte of a shard before all of that shard has been checked. `sound` has the numbers
    of the checked shards, and processes that share the checking add to it.
    """

    def __init__(self, folder: Path, info: SplitInfo) -> None:
        self.folder = folder
        self.info = info
        self._vocab_size = read_manifest(folder).tokenizer.vocab_size
        self.sound: set[int] = set()
        for number in range(len(info.shards)):
            self.check_size(number)
        if info != SplitInfo.of(info.shards):
            raise damaged(f"the totals in {folder / MANIFEST} are not those of its shards")
        self._first_token = offsets_of([shard.tokens for shard in info.shards])
        self._first_document = offsets_of([shard.documents for shard in info.shards])
        self.shard = lru_cache(maxsize=_MAPPED_SHARDS)(self._open)
        self._reader = cache(self._open_for_rows)

    def _open(self, number: int) -> Documents:
        return read_shard(self._checked_path(number))

    def _open_for_rows(self, number: int) -> ShardFile | Documents:
        return ShardFile(self._checked_path(number), check=partial(self.check, number))

    def _checked_path(self, number: int) -> Path:
        if number not in self.sound:
            self.check(number)
            self.sound.add(number)
        self.check_size(number)
        return self.path(number)

    def shards(self) -> Iterator[Documents]:
        return map(self.shard, range(len(self.info.shards)))

    def path(self, number: int) -> Path:
        return self.folder / self.info.shards[number].file

    def check_size(self, number: int) -> None:
        if problem := shard_problem(self.folder, self.info.shards[number], read=False):
            raise damaged(problem)

    def check(self, number: int) -> None:
        shard = self.info.shards[number]
        if problem := content_problem(self.folder, shard, self._vocab_size):
            raise damaged(problem)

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
        return self._reader(number).document(row)

    def answers(self, index: int) -> Array:
        """Return for each of a chat's ids whether the assistant says it."""
        number, row = self._place(index)
        return self._reader(number).answers(row)

    def _place(self, index: int) -> tuple[int, int]:
        """Return a document's shard, and its row there."""
        number = int(self._first_document.searchsorted(index, side="right")) - 1
        return number, index - int(self._first_document[number])

    def read_into(self, out: Array, start: int) -> None:
        """Fill `out` with the stream's tokens from position `start`, across shards."""
        number = int(self._first_token.searchsorted(start, side="right")) - 1
        start -= int(self._first_token[number])
        while len(out):
            piece = self._reader(number).tokens(start, len(out))
            out[: len(piece)] = piece
            out = out[len(piece) :]
            number += 1
            start = 0


class Selection(Split):
    """A split without the documents whose indices are `left_out`. The files stay as they are.

    `info` describes what is kept, so its checksums name the selection and are not the files'.
    """

    def __init__(self, whole: Split, left_out: Array) -> None:
        is_kept = np.ones(whole.info.documents, bool)
        is_kept[left_out] = False
        self.left_out = left_out
        self._whole = whole
        self._kept = np.split(is_kept, whole._first_document[1:-1])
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
        super().__init__(whole.folder, SplitInfo.of(shards))
        self.sound = whole.sound

    def check(self, number: int) -> None:
        self._whole.check(number)

    def _open(self, number: int) -> Documents:
        documents = self._whole._open(number)
        kept = self._kept[number]
        return documents if kept.all() else documents.select(kept)

    def _open_for_rows(self, number: int) -> ShardFile | Documents:
        return self._whole._reader(number) if self._kept[number].all() else self._open(number)
