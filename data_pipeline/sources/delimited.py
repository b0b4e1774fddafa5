"""CSV and TSV with a header row or without one."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain, compress, islice

from data_pipeline.errors import UserError
from data_pipeline.sources.fields import Kind, choose_fields, has_usual_name, kind_of
from data_pipeline.sources.records import (
    MAX_RECORD_BYTES,
    OVERSIZED,
    Piece,
    ReadOptions,
    Record,
    Tally,
    first_values,
    to_record,
)
from data_pipeline.sources.streams import TextStream

_DELIMITERS = ",;\t|"
_UNQUOTED = "if its quotes are plain text, pass --format tsv-unquoted"

# The line on which a row starts, and its cells or the reason why it has none.
Row = tuple[int, list[str] | ValueError]


def read_delimited(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    stream = TextStream(piece, options)
    kind = piece.source.format
    rows = rows_of(stream, kind, tally)
    line, header = next(rows, (0, []))
    if isinstance(header, ValueError):
        raise UserError(f"{stream.place(line)}: cannot read the header ({header}); mend the file")
    if not header:
        return
    head = first_values(rows, options)
    sample = [row for _, row in head if isinstance(row, list) and len(row) == len(header)]
    if kind != "csv" and not options.text_field:
        _require_tabs(stream.name, header)
    if not is_header(stream.name, header, sample, options, tally):
        head.insert(0, (line, header))
        sample.insert(0, header)
        header = [f"column{number}" for number in range(1, len(header) + 1)]
    kinds = _kinds(header, sample, options)
    fields = choose_fields(stream.name, kinds, options, tally, complete=True)
    read = filter(None, header) if options.reads_every_field else fields
    if any(header.count(field) > 1 for field in read):
        raise UserError(f"{stream.name} has two columns of one name in {header}; rename one")
    # Spreadsheets drop the empty cells under the unnamed columns that pad a header.
    needed = [header.index(field) for field in fields]
    needed += [column for column, name in enumerate(header) if name]
    cells_needed = max(needed, default=0) + 1
    for line, row in chain(head, rows):
        try:
            if isinstance(row, ValueError):
                raise row
            if len(row) < cells_needed or any(row[len(header) :]):
                raise ValueError(f"{len(row)} cells under {len(header)} headings")
            if kind == "tsv" and options.format is None:
                _doubt_quotes(stream, line, row, tally)
            yield to_record(dict(zip(header, row, strict=False)), fields, options, tally)
        except ValueError as error:
            tally.skip(stream.place(line), error, options)


def _kinds(header: list[str], sample: list[list[str]], options: ReadOptions) -> dict[str, Kind]:
    """A column of numbers holds no text, unless its name says so."""
    text_names = {"text"} | {field.casefold() for field in options.asked_fields}
    kinds = {}
    for column, name in enumerate(header):
        cells = [row[column] for row in sample]
        is_blank = bool(cells) and not any(map(str.strip, cells))
        has_no_text = is_blank or are_numbers(cells)
        is_named = name.strip().casefold() in text_names
        kinds[name] = Kind.OTHER if has_no_text and not is_named else kind_of(cells)
    return kinds


def _require_tabs(name: str, first: list[str]) -> None:
    if len(first) == 1 and (found := re.search("[,;|]", first[0])):
        raise UserError(
            f"{name} has no tab in its first row, but the separator {found[0]!r}; pass --format "
            "csv, or name the one column with --text-field, as column1 if it has no header"
        )


def _doubt_quotes(stream: TextStream, line: int, row: list[str], tally: Tally) -> None:
    """Stray quotes may have joined several rows, if its first and last line would be rows too."""
    lines = "\t".join(row).split("\n")
    if len(lines) == 1 or lines[-1].startswith("\t"):
        return
    if any(each.count("\t") != len(row) - 1 for each in (lines[0], lines[-1])):
        return
    advice = f"{_UNQUOTED}, and otherwise --format tsv"
    if len(row) > 1:
        raise UserError(f"{stream.place(line)}: quotes join {len(lines)} rows into one; {advice}")
    tally.note("quotes", f"quotes join several lines of {stream.name} into one document; {advice}")


def rows_of(stream: TextStream, kind: str, tally: Tally) -> Iterator[Row]:
    """Yield each row that is not blank."""
    problems: dict[int, str] = {}
    quotes = 0

    def decoded() -> Iterator[str]:
        nonlocal quotes
        for number, line in enumerate(stream.split(), start=1):
            if problem := stream.problem(line):
                problems[number] = problem
            quotes = line.count(b'"')
            yield "\n" if problem == OVERSIZED else line.decode() + "\n"

    lines = decoded()
    start = list(islice(lines, 1))
    while start and start[-1].isspace() and not problems and (more := list(islice(lines, 1))):
        start += more
    first = start[-1] if start else ""
    delimiter = max(_DELIMITERS, key=re.sub(r'"[^"]*"', "", first).count) if kind == "csv" else "\t"
    if declared := re.fullmatch(r"sep=(.)\n", first):
        delimiter = declared[1]
        start[-1] = "\n"
    csv.field_size_limit(MAX_RECORD_BYTES)
    reader = csv.reader(
        chain(start, lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL,
        # "id, text" as people type it; without this a quoted cell would keep its quotes.
        skipinitialspace=f"{delimiter} " in first,
        strict=True,
    )
    advice = f"; {_UNQUOTED}" if kind == "tsv" else ""
    while True:
        line = reader.line_num + 1
        try:
            row = next(reader, None)
        except csv.Error as error:
            if reader.line_num > line or quotes % 2:
                # Skipping would drop the rows that the quote swallowed, or read its cell as rows.
                raise UserError(
                    f"{stream.place(line)}: a quote opens here and is not closed properly "
                    f"({error}, line {reader.line_num}); mend the file{advice}"
                ) from None
            problems.setdefault(line, f"bad quoting ({error}){advice}")
        if problems:
            number = min(problems)
            yield number, ValueError(problems[number])
            problems.clear()
        elif row is None:
            return
        elif "".join(row).strip():
            yield line, row
        else:
            tally.skipped["blank lines"] += 1


_NUMBER_OR_GAP = re.compile(
    r"[-+.,\s]*+(\d[-+.,\d\s]*+(e[-+]?\d+)?|nan|inf(inity)?|n/?a|null|none|#\S+)?\s*", re.I
)
# What `--text-field` calls a column of a table without a header.
_COLUMN = re.compile(r"column\d+")
_PROSE = re.compile(r".*[^\W\d][.!?…][\"'”’)]?\s*|\s*(\S+\s+){4,}\S+\s*", re.DOTALL)


def is_header(
    name: str, first: list[str], below: Sequence[list[str]], options: ReadOptions, tally: Tally
) -> bool:
    """Tell a header from data by a sample of the rows `below` it, or else ask the user."""
    if asked := options.asked_fields:
        headings = {cell.strip().casefold() for cell in first}
        return not all(_COLUMN.fullmatch(field) and field not in headings for field in asked)
    if any(map(has_usual_name, first)):
        return True
    # Without names for its columns, only a row that holds a list could be a conversation.
    if options.wants_conversations and not any("[" in cell for cell in first):
        return True
    columns = list(zip(*below, strict=True)) or [()] * len(first)
    # pandas writes its index as a first column without a name.
    if below and not first[0] and list(columns[0]) == list(map(str, range(len(below)))):
        return True
    over_numbers = compress(first, map(are_numbers, columns))
    names_numbers = not all(map(_NUMBER_OR_GAP.fullmatch, over_numbers))
    has_sentence = any(map(_PROSE.fullmatch, first))
    if has_sentence and not names_numbers:
        tally.note(
            "header",
            f"{name} has no header, so its first row is read as text; if that row does name the "
            "columns, choose one with --text-field",
        )
        return False
    # Single words above sentences may be names of columns, but may as well be short texts.
    if names_numbers and not has_sentence:
        tally.note(
            "header",
            f"the first row of {name} is taken as its header: {', '.join(first)[:60]!r}; "
            "--text-field ends this warning",
        )
        tally.skipped["rows that were taken as headers"] += 1
        return True
    raise UserError(
        f"cannot tell whether the first row of {name} is a header: {', '.join(first)[:60]!r}. If "
        "it is, name the text's column with --text-field; if it is data, give the column's "
        "number, as in --text-field column1"
    )


def are_numbers(column: Sequence[str]) -> bool:
    """Say whether the cells are numbers, with any gaps between them, however those are marked."""
    return all(map(_NUMBER_OR_GAP.fullmatch, column)) and not all(map(_is_word, column))


def _is_word(cell: str) -> bool:
    return "#" in cell or not any(map(str.isdigit, cell))
