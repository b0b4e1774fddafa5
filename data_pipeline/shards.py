"""Arrow shards: one row a document, and one record batch a file, so tokens are contiguous."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from data_pipeline.errors import UserError
from data_pipeline.manifest import ShardInfo
from data_pipeline.stored import replacing

Array = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]


def offsets_of(lengths: Array | Sequence[int]) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True)
class Documents:
    """Tokenized documents. Document i is ids[offsets[i] : offsets[i + 1]].

    In a chat, `is_answer` is 1 or 0 for each id, and the prompt ends at the first 1. A document is
    one answer, and `answer_numbers` count those of each conversation from 0.
    """

    ids: Array
    offsets: Array
    text_bytes: Array
    prompt_lengths: Array | None = None
    is_answer: Array | None = None
    answer_numbers: Array | None = None

    def __len__(self) -> int:
        return len(self.text_bytes)

    def __getitem__(self, index: int) -> Array:
        return self.ids[self.offsets[index] : self.offsets[index + 1]]

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def owners(self, positions: Array) -> Array:
        """Return the document that holds each of these positions of `ids`."""
        return self.offsets.searchsorted(positions, side="right") - 1

    def tokens(self, start: int, count: int) -> Array:
        """Return up to `count` of the ids from position `start`."""
        return self.ids[start : start + count]

    def document(self, index: int) -> tuple[Array, int]:
        """Return a document's ids, and how many of them are its prompt."""
        return self[index], 0 if self.prompt_lengths is None else int(self.prompt_lengths[index])

    def answers(self, index: int) -> Array:
        assert self.is_answer is not None
        return self.is_answer[self.offsets[index] : self.offsets[index + 1]]

    def select(self, chosen: Bools) -> "Documents":
        by_token = chosen.repeat(self.lengths)
        return Documents(
            ids=self.ids[by_token],
            is_answer=None if self.is_answer is None else self.is_answer[by_token],
            offsets=offsets_of(self.lengths[chosen]),
            text_bytes=self.text_bytes[chosen],
            prompt_lengths=None if self.prompt_lengths is None else self.prompt_lengths[chosen],
            answer_numbers=None if self.answer_numbers is None else self.answer_numbers[chosen],
        )

    @staticmethod
    def join(parts: Sequence["Documents"]) -> "Documents":
        def joined(arrays: list[Array | None]) -> Array | None:
            present = [array for array in arrays if array is not None]
            return np.concatenate(present) if present else None

        return Documents(
            ids=np.concatenate([part.ids for part in parts]),
            offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
            text_bytes=np.concatenate([part.text_bytes for part in parts]),
            prompt_lengths=joined([part.prompt_lengths for part in parts]),
            is_answer=joined([part.is_answer for part in parts]),
            answer_numbers=joined([part.answer_numbers for part in parts]),
        )


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _column(values: Array) -> pa.Array:
    # pa.array() would do, but it imports pandas, which takes longer than writing a shard.
    kind = pa.from_numpy_dtype(values.dtype)
    no_nulls = None
    return pa.Array.from_buffers(kind, len(values), [no_nulls, pa.py_buffer(values)])


def _values(column: pa.Array) -> Array:
    return cast(Array, np.from_dlpack(column))


def _record_batch(documents: Documents) -> pa.RecordBatch:
    offsets = _column(documents.offsets.astype(np.int32))
    columns = {
        "input_ids": pa.ListArray.from_arrays(offsets, _column(documents.ids)),
        "text_bytes": _column(documents.text_bytes.astype(np.int32)),
    }
    if documents.prompt_lengths is not None:
        columns["prompt_length"] = _column(documents.prompt_lengths.astype(np.int32))
    if documents.is_answer is not None:
        columns["is_answer"] = pa.ListArray.from_arrays(offsets, _column(documents.is_answer))
    if documents.answer_numbers is not None:
        columns["answer_number"] = _column(documents.answer_numbers.astype(np.int32))
    return pa.RecordBatch.from_arrays(list(columns.values()), names=list(columns))


def write_shard(folder: Path, name: str, documents: Documents) -> ShardInfo:
    batch = _record_batch(documents)
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        pa.ipc.new_file(file, batch.schema) as writer,
    ):
        writer.write_batch(batch)
    return ShardInfo(
        file=name,
        documents=len(documents),
        tokens=len(documents.ids),
        text_bytes=int(documents.text_bytes.sum()),
        file_bytes=path.stat().st_size,
        sha256=checksum(path),
    )


class DamagedDataError(UserError):
    """Prepared data differs from its manifest."""


def damaged(problem: str) -> DamagedDataError:
    return DamagedDataError(f"{problem}; restore it, or prepare the data again")


class _Column(NamedTuple):
    """Where an array lies in its file. `start` is in bytes."""

    start: int
    length: int
    dtype: np.dtype[Any]


class ShardFile:
    """A reader of rows by their place in the file, which holds neither a mapping nor a descriptor.

    Linux limits both for each process, and kills one that reads a mapping of a truncated file.
    `check` is called if the file has been written to since, and raises unless it is as it was.
    """

    def __init__(self, path: Path, check: Callable[[], None]) -> None:
        shard, content = _load(path, mapped=True)

        def column(array: Array) -> _Column:
            return _Column(array.ctypes.data - content.address, len(array), array.dtype)

        self.path = path
        self.check = check
        self.ids = column(shard.ids)
        self.offsets = column(shard.offsets)
        self.prompt_lengths = None if shard.prompt_lengths is None else column(shard.prompt_lengths)
        self.is_answer = None if shard.is_answer is None else column(shard.is_answer)
        self.checked_as = (content.size, path.stat().st_mtime_ns)

    def tokens(self, start: int, count: int) -> Array:
        with self._opened() as descriptor:
            return self._read(descriptor, self.ids, start, count)

    def document(self, index: int) -> tuple[Array, int]:
        with self._opened() as descriptor:
            start, end = self._read(descriptor, self.offsets, index, 2).tolist()
            ids = self._read(descriptor, self.ids, start, end - start)
            if self.prompt_lengths is None:
                return ids, 0
            return ids, int(self._read(descriptor, self.prompt_lengths, index, 1)[0])

    def answers(self, index: int) -> Array:
        assert self.is_answer is not None
        with self._opened() as descriptor:
            start, end = self._read(descriptor, self.offsets, index, 2).tolist()
            return self._read(descriptor, self.is_answer, start, end - start)

    @contextmanager
    def _opened(self) -> Iterator[int]:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise damaged(f"{self.path} is missing") from None
        try:
            status = os.fstat(descriptor)
            if (now := (status.st_size, status.st_mtime_ns)) != self.checked_as:
                self.check()
                self.checked_as = now
            yield descriptor
        finally:
            os.close(descriptor)

    def _read(self, descriptor: int, column: _Column, first: int, count: int) -> Array:
        width = column.dtype.itemsize
        size = width * min(count, column.length - first)
        content = os.pread(descriptor, size, column.start + width * first)
        if len(content) < size:
            raise damaged(f"{self.path} is truncated")
        return np.frombuffer(content, column.dtype)


def read_shard(path: Path, *, mapped: bool = True) -> Documents:
    """Return the shard's arrays, as views of a mapping of the file or of a copy of it."""
    documents, _ = _load(path, mapped=mapped)
    return documents


def _load(path: Path, *, mapped: bool) -> tuple[Documents, pa.Buffer]:
    try:
        with (pa.memory_map if mapped else pa.OSFile)(str(path)) as file:
            content = file.read_buffer()
        batch = pa.ipc.open_file(content).get_batch(0)
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise damaged(f"cannot read the shard {path} ({error})") from None
    ids = batch["input_ids"]
    names = batch.schema.names
    documents = Documents(
        ids=_values(ids.values),
        offsets=_values(ids.offsets),
        text_bytes=_values(batch["text_bytes"]),
        prompt_lengths=_values(batch["prompt_length"]) if "prompt_length" in names else None,
        is_answer=_values(batch["is_answer"].values) if "is_answer" in names else None,
        answer_numbers=_values(batch["answer_number"]) if "answer_number" in names else None,
    )
    return documents, content


def shard_problem(folder: Path, shard: ShardInfo, *, read: bool) -> str | None:
    """Say what is wrong with a shard: by its size, and by its checksum too if `read`."""
    path = folder / shard.file
    try:
        size = path.stat().st_size
    except FileNotFoundError:
        return f"{path} is missing"
    if size != shard.file_bytes:
        change = "truncated" if size < shard.file_bytes else "altered"
        return f"{path} is {change}: it has {size:,} bytes, not {shard.file_bytes:,}"
    if read and checksum(path) != shard.sha256:
        return f"{path} is altered: its checksum differs"
    return None


def content_problem(folder: Path, shard: ShardInfo, vocab_size: int) -> str | None:
    """Read every byte. A shard with the right checksum must also hold what the manifest says."""
    if problem := shard_problem(folder, shard, read=True):
        return problem
    path = folder / shard.file
    documents = read_shard(path, mapped=False)
    if len(documents) != shard.documents or len(documents.ids) != shard.tokens:
        return f"{path} does not have the documents and tokens that the manifest counts"
    largest = int(documents.ids.max(initial=0))
    if largest >= vocab_size:
        return f"{path} holds the id {largest:,}, and the vocabulary has only {vocab_size:,}"
    return None
