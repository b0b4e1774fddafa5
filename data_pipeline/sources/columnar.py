"""Parquet, and Arrow in both its file and its stream form."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from data_pipeline.errors import UserError
from data_pipeline.sources.compression import decompressor, open_binary
from data_pipeline.sources.fields import Kind, choose_fields
from data_pipeline.sources.records import (
    MAX_RECORD_BYTES,
    OVERSIZED,
    Malformed,
    Piece,
    ReadOptions,
    Record,
    Source,
    Tally,
    to_record,
)

BATCH_ROWS = 128
BATCH_BYTES = 2**22
_TEXT_TYPES = {"string", "large_string", "string_view", "binary", "large_binary", "binary_view"}


@contextmanager
def _open(source: Source) -> Iterator[IO[bytes]]:
    """The file with random access, which a compressed one has only once it is unpacked."""
    try:
        with open_binary(source.name) as file:
            if decompressor(source.name) is None:
                yield file
                return
            with tempfile.TemporaryFile() as unpacked:
                shutil.copyfileobj(file, unpacked)
                unpacked.seek(0)
                yield unpacked
    except (pa.ArrowException, OSError) as error:
        raise UserError(
            f"cannot read {source.name} as {source.format} ({error}); "
            "get a whole copy, or check --format"
        ) from None


def _is_arrow_file(file: IO[bytes]) -> bool:
    magic = file.read(6)
    file.seek(0)
    return magic == b"ARROW1"


def group_sizes(source: Source) -> list[int]:
    """Bytes in each part that can be read on its own: row groups, or record batches."""
    import pyarrow.parquet as pq

    if decompressor(source.name) is not None:
        return [source.size]
    with _open(source) as file:
        if source.format == "parquet":
            metadata = pq.read_metadata(file)
            return [metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups)]
        count = pa.ipc.open_file(file).num_record_batches if _is_arrow_file(file) else 1
        if count == 0:
            return []
        return [source.size // count] * count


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
    if not pa.types.is_nested(kind):
        return Kind.OTHER
    inner = kind.field(0).type
    if pa.types.is_nested(inner):
        return Kind.NESTED
    return Kind.LIST_OF_STRINGS if str(inner) in _TEXT_TYPES else Kind.OTHER


def _cells(batch: pa.RecordBatch, field: str) -> list[object]:
    table = pa.Table.from_batches([batch])
    while field not in table.column_names:
        table = table.flatten()
    # As bytes, because a column that claims to be UTF-8 need not be.
    is_list = pa.types.is_nested(table[field].type)
    as_bytes = pa.large_list(pa.large_binary()) if is_list else pa.large_binary()
    return list(table[field].cast(as_bytes).to_pylist())


@dataclass(frozen=True)
class _Batches:
    """A piece's record batches. A message calls their first row `place`, row `rows_before` + 1."""

    batches: Iterable[pa.RecordBatch]
    fields: list[str]
    place: str
    rows_before: int = 0


def read_columnar(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record | Malformed]:
    with _open(piece.source) as file:
        if piece.source.format == "parquet":
            batches = _parquet_batches(file, piece, options, tally)
        elif _is_arrow_file(file):
            batches = _arrow_file_batches(file, piece, options, tally)
        else:
            batches = _arrow_stream_batches(file, piece, options, tally)
        for row, values in enumerate(_rows(batches), start=batches.rows_before + 1):
            try:
                record = to_record(list(values), options.encoding)
                if record.size > MAX_RECORD_BYTES:
                    raise ValueError(OVERSIZED)
                yield record
            except ValueError as error:
                yield Malformed(place=f"{batches.place}, row {row}", reason=str(error))


def _parquet_batches(file: IO[bytes], piece: Piece, options: ReadOptions, tally: Tally) -> _Batches:
    import pyarrow.parquet as pq

    name = piece.source.name
    parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    fields = choose_fields(name, _kinds(parquet.schema_arrow), options, tally, complete=True)
    groups = range(parquet.num_row_groups)[piece.start : piece.end]
    rows_before = sum(parquet.metadata.row_group(i).num_rows for i in range(piece.start))
    sizes = map(parquet.metadata.row_group, groups)
    rows = min((_rows_at_once(each.total_byte_size, each.num_rows) for each in sizes), default=1)
    batches = parquet.iter_batches(rows, row_groups=groups, columns=fields, use_threads=False)
    return _Batches(batches, fields, place=name, rows_before=rows_before)


def _arrow_file_batches(
    file: IO[bytes], piece: Piece, options: ReadOptions, tally: Tally
) -> _Batches:
    name = piece.source.name
    reader = pa.ipc.open_file(file)
    fields = choose_fields(name, _kinds(reader.schema), options, tally, complete=True)
    numbers = range(reader.num_record_batches)[piece.start : piece.end]
    place = f"{name}, from batch {piece.start + 1}" if piece.start else name
    return _Batches(map(reader.get_batch, numbers), fields, place=place)


def _arrow_stream_batches(
    file: IO[bytes], piece: Piece, options: ReadOptions, tally: Tally
) -> _Batches:
    name = piece.source.name
    reader = pa.ipc.open_stream(file)
    fields = choose_fields(name, _kinds(reader.schema), options, tally, complete=True)
    return _Batches(reader, fields, place=name)


def _rows_at_once(size: int, rows: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(size, 1)))


def _rows(batches: _Batches) -> Iterator[tuple[object, ...]]:
    for batch in batches.batches:
        rows = _rows_at_once(batch.nbytes, len(batch))
        for start in range(0, len(batch), rows):
            part = batch.slice(offset=start, length=rows)
            columns = [_cells(part, field) for field in batches.fields]
            yield from zip(*columns, strict=True)
