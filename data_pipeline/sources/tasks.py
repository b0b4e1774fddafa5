"""Sources cut into tasks, which depend on the inputs alone and never on the number of workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from data_pipeline.sources import hub
from data_pipeline.sources.columnar import group_sizes, read_columnar
from data_pipeline.sources.delimited import read_delimited
from data_pipeline.sources.detokenizers import DETOKENIZERS
from data_pipeline.sources.json_records import read_json_array, read_jsonl
from data_pipeline.sources.records import Piece, ReadOptions, Record, Source, Tally
from data_pipeline.sources.streams import can_seek
from data_pipeline.sources.text import LONGEST_PASSAGE, read_text

TASK_BYTES = 64 * 2**20

Task = tuple[Piece, ...]

_READERS: dict[str, Callable[[Piece, ReadOptions, Tally], Iterator[Record]]] = {
    "text": read_text,
    "jsonl": read_jsonl,
    "json": read_json_array,
    "csv": read_delimited,
    "tsv": read_delimited,
    "tsv-unquoted": read_delimited,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "hub": hub.read_hub,
}


def cut_into_tasks(
    sources: Sequence[Source], options: ReadOptions, task_bytes: int = TASK_BYTES
) -> list[Task]:
    """Return runs of consecutive pieces with about `task_bytes` of input each."""
    pieces = [piece for source in sources for piece in _pieces(source, options, task_bytes)]
    runs = _runs([piece.size for piece in pieces], task_bytes)
    return [tuple(pieces[start:end]) for start, end in runs]


def _runs(sizes: Sequence[int], limit: int) -> Iterator[tuple[int, int]]:
    start = 0
    total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > limit:
            yield start, index
            start = index
            total = 0
        total += size
    if sizes:
        yield start, len(sizes)


def _pieces(source: Source, options: ReadOptions, task_bytes: int) -> list[Piece]:
    if source.format == "hub":
        shards = range(hub.count_shards(source))
        return [Piece(source, size=task_bytes, start=shard, end=shard + 1) for shard in shards]
    is_large = source.size > task_bytes
    by_line = source.format == "jsonl" or (source.format == "text" and options.documents != "file")
    if is_large and by_line and can_seek(source, options):
        return _pieces_by_bytes(source, options, task_bytes)
    if is_large and source.format in ("parquet", "arrow"):
        sizes = group_sizes(source)
        runs = list(_runs(sizes, task_bytes))
        if len(runs) > 1:
            return [Piece(source, sum(sizes[start:end]), start, end) for start, end in runs]
    return [Piece(source, size=source.size)]


def _pieces_by_bytes(source: Source, options: ReadOptions, task_bytes: int) -> list[Piece]:
    if source.format == "text" and options.cuts_passages:
        # The search for a passage's end must not reach past the next piece's start.
        task_bytes = max(task_bytes, 2 * LONGEST_PASSAGE)
    count = math.ceil(source.size / task_bytes)
    ends = [source.size * number // count for number in range(count + 1)]
    return [
        Piece(source, size=end - start, start=start, end=end if end < source.size else None)
        for start, end in pairwise(ends)
    ]


def read_task(task: Task, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    """Yield the task's usable records. What is left out is counted in `tally`."""
    detokenize = DETOKENIZERS[options.detokenizer] if options.detokenizer else None
    for piece in task:
        piece.source.require_unchanged()
        for record in _READERS[piece.source.format](piece, options, tally):
            text, prompt, conversation = record
            if not text or text.isspace():
                has_messages = conversation is not None and conversation.messages
                kind = "conversations without an answer" if has_messages else "empty records"
                tally.skipped[kind] += 1
                continue
            if detokenize:
                record = record._replace(text=detokenize(text.decode()).encode())
            yield record if prompt is None else record._replace(prompt=prompt + b"\n")
        piece.source.require_unchanged()
