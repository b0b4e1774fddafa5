"""Parquet, and Arrow in both its file and its stream form."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import are_keys_of_message, without_nulls
from data_pipeline.sources.fields import Kind, choose_fields, kind_of, kind_of_list
from data_pipeline.sources.records import (
    SAMPLED_RECORDS,
    Piece,
    ReadOptions,
    Record,
    Source,
    Tally,
    to_record,
)
from data_pipeline.sources.streams import decompressor, open_binary

BATCH_ROWS = 128
BATCH_BYTES = 2**22
_TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view"}


@contextmanager
def _open(source: Source) -> Iterator[IO[bytes]]:
    """Yield the file with random access, which a compressed one has only once it is unpacked."""
    try:
        with open_binary(source.name) as file:
            if decompressor(source.name) is None:
                yield file
                return
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                unpacked.seek(0)
                yield unpacked
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"cannot read {source.name} as {source.format} ({error}); "
            "get a whole copy, or check --format"
        ) from None


def _is_arrow_file(file: IO[bytes]) -> bool:
    magic = file.read(6)
    file.seek(0)
    return magic == b"ARROW1"


def group_sizes(source: Source) -> list[int]:
    """Return bytes in each part that can be read on its own: row groups, or record batches."""
    import pyarrow.parquet as pq

    if decompressor(source.name) is not None:
        return [source.size]
    with _open(source) as file:
        if source.format == "parquet":
            metadata = pq.read_metadata(file)
            return [metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)]
        count = pa.ipc.open_file(file).num_record_batches if _is_arrow_file(file) else 1
        return [source.size // count for _ in range(count)]


def _kinds(fields: pa.Schema | pa.StructType, prefix: str = "") -> dict[str, Kind]:
    found = {}
    for field in fields:
        if pa.types.is_struct(field.type):
            found.update(_kinds(field.type, f"{prefix}{field.name}."))
        else:
            found[prefix + field.name] = _kind(field.type)
    return found


def _kind(kind: pa.DataType) -> Kind:
    if pa.types.is_dictionary(kind):
        return _kind(kind.value_type)
    if str(kind) in _TEXT_TYPES or pa.types.is_null(kind):
        return Kind.TEXT
    if str(kind) == "extension<arrow.json>":
        return Kind.NESTED
    items = getattr(kind, "value_type", pa.null())
    if pa.types.is_struct(items) and are_keys_of_message([field.name for field in items]):
        return Kind.CONVERSATION
    inner = [_kind(kind.field(number).type) for number in range(kind.num_fields)]
    if len(inner) == 1 and not pa.types.is_struct(kind):
        return kind_of_list(inner[0])
    return Kind.OTHER if set(inner) <= {Kind.OTHER} else Kind.NESTED


def _cells(batch: pa.RecordBatch, field: str, *, is_text: bool) -> list[object]:
    table = pa.Table.from_batches([batch])
    while field not in table.column_names:
        table = table.flatten()
    if not is_text or _kind(table[field].type) is Kind.CONVERSATION:
        return list(without_nulls(table[field].to_pylist()))
    # As bytes, because a column that claims to be UTF-8 need not be.
    is_list = pa.types.is_nested(table[field].type)
    as_bytes = pa.large_list(pa.large_binary()) if is_list else pa.large_binary()
    return list(table[field].cast(as_bytes).to_pylist())


class _Table(NamedTuple):
    """A message calls the piece's first row `place`, row `rows_before` + 1."""

    schema: pa.Schema
    batches: Callable[[list[str]], Iterable[pa.RecordBatch]]
    place: str
    rows_before: int = 0


def read_columnar(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    name = piece.source.name
    with _open(piece.source) as file:
        first = _table(file, replace(piece, start=0, end=None))
        kinds = _kinds(first.schema)
        fields = choose_fields(name, kinds, options, tally, complete=True)
        is_guess = not (options.text_field or options.wants_conversations) and fields[0] != "text"
        if is_guess and kinds[fields[0]] is not Kind.CONVERSATION:
            # Only its values show whether a guessed column holds ids or URLs.
            sample = [row[fields[0]] for row in islice(_rows(first, fields), SAMPLED_RECORDS)]
            kinds[fields[0]] = kind_of([(cell or b"").decode("latin-1") for cell in sample])
            choose_fields(name, kinds, options, tally, complete=True)
        table = _table(file, piece)
        texts = [] if options.wants_conversations else fields
        others = []
        if options.reads_every_field:
            others = [each for each in table.schema.names if each not in options.ignore_fields]
        for number, row in enumerate(_rows(table, texts, others), start=table.rows_before + 1):
            try:
                yield to_record(row, fields, options, tally)
            except ValueError as error:
                tally.skip(f"{table.place}, row {number}", error, options)


def _table(file: IO[bytes], piece: Piece) -> _Table:
    name = piece.source.name
    file.seek(0)
    if piece.source.format == "parquet":
        return _parquet_table(file, piece)
    if _is_arrow_file(file):
        reader = pa.ipc.open_file(file)
        numbers = range(reader.num_record_batches)[piece.start : piece.end]
        place = f"{name}, from batch {piece.start + 1}" if piece.start else name
        return _Table(reader.schema, lambda _: map(reader.get_batch, numbers), place=place)
    stream = pa.ipc.open_stream(file)

    def to_the_files_end(_fields: list[str]) -> Iterator[pa.RecordBatch]:
        yield from stream
        if file.read(1):
            raise OSError("bytes follow the end of its stream")

    return _Table(stream.schema, to_the_files_end, place=name)


def _parquet_table(file: IO[bytes], piece: Piece) -> _Table:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(
        file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    groups = range(parquet.num_row_groups)[piece.start : piece.end]
    sizes = map(parquet.metadata.row_group, groups)
    rows = min((_rows_at_once(each.total_byte_size, each.num_rows) for each in sizes), default=1)
    return _Table(
        parquet.schema_arrow,
        lambda fields: parquet.iter_batches(rows, groups, columns=fields, use_threads=False),
        place=piece.source.name,
        rows_before=sum(parquet.metadata.row_group(i).num_rows for i in range(piece.start)),
    )


def _rows_at_once(size: int, rows: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(size, 1)))


def _rows(table: _Table, texts: list[str], others: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    names = list(dict.fromkeys([*texts, *others]))
    for batch in table.batches(names):
        rows = _rows_at_once(batch.nbytes, len(batch))
        for start in range(0, len(batch), rows):
            part = batch.slice(offset=start, length=rows)
            columns = [_cells(part, name, is_text=name in texts) for name in names]
            for cells in zip(*columns, strict=True):
                yield dict(zip(names, cells, strict=True))
