"""CSV and TSV with a header row."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from data_pipeline.errors import UserError
from data_pipeline.sources.records import (
    MAX_RECORD_BYTES,
    Malformed,
    Piece,
    ReadOptions,
    Record,
    Tally,
    choose_fields,
    oversized,
    to_record,
)
from data_pipeline.sources.streams import TextStream

SAMPLED_ROWS = 32
_NUMBER = re.compile(r"[-+.,\d\s]*")

Row = tuple[int, list[str] | csv.Error]


def read_delimited(
    piece: Piece, options: ReadOptions, tally: Tally
) -> Iterator[Record | Malformed]:
    stream = TextStream(piece, options)
    rows = rows_of(stream, piece.source.format, tally)
    line, header = next(rows, (0, []))
    if isinstance(header, csv.Error):
        raise UserError(f"{stream.place(line)}: cannot read the header ({header}); mend the file")
    if not header:
        return
    head = list(islice(rows, SAMPLED_ROWS))
    sample = [row for _, row in head if isinstance(row, list) and len(row) == len(header)]
    is_text = _text_columns(header, sample, options)
    fields = choose_fields(stream.name, is_text, options, tally)
    if any(header.count(field) > 1 for field in fields):
        raise UserError(f"{stream.name} has two columns of one name in {header}; rename one")
    columns = [header.index(field) for field in fields]
    # Spreadsheets drop the empty cells under the unnamed columns that pad a header.
    named_columns = [column for column, name in enumerate(header) if name]
    cells_needed = max(named_columns + columns) + 1
    for line, row in chain(head, rows):
        if isinstance(row, csv.Error):
            reason = f"bad quoting ({row})"
            if piece.source.format == "tsv":
                reason += "; for a TSV without quoting, pass --format tsv-unquoted"
            yield Malformed(stream.place(line), reason)
        elif len(row) < cells_needed or any(row[len(header) :]):
            reason = f"{len(row)} cells under {len(header)} headings"
            yield Malformed(stream.place(line), reason)
        else:
            yield to_record([row[column] for column in columns])


def _text_columns(
    header: list[str], sample: list[list[str]], options: ReadOptions
) -> dict[str, bool]:
    """A column holds text unless it has only numbers, and even then if its name says so."""
    text_names = {"text"} | {field.casefold() for field in options.asked_fields}
    is_text = {}
    for column, name in enumerate(header):
        only_numbers = bool(sample) and all(_NUMBER.fullmatch(row[column]) for row in sample)
        is_text[name] = name.strip().casefold() in text_names or not only_numbers
    return is_text


def _likeliest_delimiter(header: str, kind: str) -> str:
    if kind != "csv":
        return "\t"
    outside_quotes = re.sub(r'"[^"]*"', "", header)
    return max(",;\t|", key=outside_quotes.count)


def rows_of(stream: TextStream, kind: str, tally: Tally) -> Iterator[Row]:
    """Each row that is not blank, with the line on which it starts."""
    lines = (line.decode() + "\n" for line in stream.split())
    start = list(islice(lines, SAMPLED_ROWS))
    first = next((line for line in start if line.strip()), "")
    if declared := re.fullmatch(r"sep=(.)\n", first):
        delimiter = declared[1]
        start[start.index(first)] = "\n"
    else:
        delimiter = _likeliest_delimiter(first, kind=kind)
    csv.field_size_limit(MAX_RECORD_BYTES)
    reader = csv.reader(
        chain(start, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL,
        # "id, text" as people type it; without this a quoted cell would keep its quotes.
        skipinitialspace=f"{delimiter} " in first,
        strict=True,
    )
    while True:
        line = reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise oversized(stream.place(line)) from None
            if reader.line_num > line:
                # Skipping this "record" would drop every row that the open quote swallowed.
                message = (
                    f"{stream.place(line)}: a quote opens here and is not closed properly "
                    f"({error}, line {reader.line_num}); mend the file"
                )
                if kind == "tsv":
                    message += ", or pass --format tsv-unquoted"
                raise UserError(message) from None
            yield line, error
            continue
        if "".join(row).strip():
            yield line, row
        else:
            tally.skipped["blank lines"] += 1
