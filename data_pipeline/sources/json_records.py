"""JSON Lines and JSON arrays. A record is an object, or the text itself as a string."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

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

SAMPLED_RECORDS = 32
_SPACE = re.compile(r"\s*")

# A line number, and the value there or the reason why there is none.
Numbered = tuple[int, object]


def holds_array(piece: Piece, options: ReadOptions) -> bool:
    """A .json file is an array or, as many corpora have it, JSON Lines."""
    blocks = TextStream(piece, options).blocks()
    return next((block.lstrip()[:1] for block in blocks if block.strip()), b"") == b"["


def read_jsonl(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record | Malformed]:
    stream = TextStream(piece, options)
    # Every piece judges the fields by the file's first records, so that all choose alike.
    head = TextStream(replace(piece, start=0, end=None), options)
    sample = [value for _, value in islice(_lines(head, Tally()), SAMPLED_RECORDS)]
    return to_records(_lines(stream, tally), sample, stream.name, stream.place, options, tally)


def read_json_array(
    piece: Piece, options: ReadOptions, tally: Tally
) -> Iterator[Record | Malformed]:
    stream = TextStream(piece, options)
    values = _elements(stream)
    head = list(islice(values, SAMPLED_RECORDS))
    sample = [value for _, value in head]
    return to_records(chain(head, values), sample, stream.name, stream.place, options, tally)


def _lines(stream: TextStream, tally: Tally) -> Iterator[Numbered]:
    import orjson

    for number, line in enumerate(stream.split(), 1):
        try:
            yield number, orjson.loads(line)
        except ValueError:
            # Files joined with `cat` have a mark inside, and Python writes NaN, which is not JSON.
            text = line.decode().lstrip("\ufeff")
            if not text.strip():
                tally.skipped["blank lines"] += 1
                continue
            try:
                yield number, json.loads(text)
            except (ValueError, RecursionError) as error:
                yield number, ValueError(f"not valid JSON ({getattr(error, 'msg', error)})")


def _elements(stream: TextStream) -> Iterator[Numbered]:
    """The elements of one array, without holding the file in memory."""
    blocks, decoder = stream.blocks(), json.JSONDecoder()
    text, position, line = "", 0, 1

    def read_more() -> bool:
        nonlocal text, position
        if len(text) - position > MAX_RECORD_BYTES:
            raise oversized(stream.place(line))
        block = next(blocks, None)
        text, position = text[position:] + (block or b"").decode(), 0
        return block is not None

    def move_to(end: int) -> None:
        nonlocal position, line
        line, position = line + text.count("\n", position, end), end

    def peek() -> str:
        while True:
            move_to(_SPACE.match(text, position).end())  # type: ignore[union-attr]
            if position < len(text) or not read_more():
                return text[position : position + 1]

    def broken(reason: str) -> UserError:
        return UserError(f"{stream.place(line)}: not a valid JSON array ({reason}); mend the file")

    expected = "["
    while (mark := peek()) == expected:
        move_to(position + 1)
        if peek() == "]":
            mark = "]"
            break
        while True:
            try:
                value, end = decoder.raw_decode(text, position)
                break
            except json.JSONDecodeError as error:
                # An error at the end of what has been read may only be a record cut in two.
                cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 16
                if not cut:
                    move_to(error.pos)
                if not (cut and read_more()):
                    raise broken(error.msg) from None
            except RecursionError:
                raise broken("nested too deeply") from None
        yield line, value
        move_to(end)
        expected = ","
    if mark != "]":
        raise broken(f"expected {expected!r} or ']'")
    move_to(position + 1)
    if peek():
        raise broken("text follows its end")


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _lookup(record: dict[str, Any], field: str) -> object:
    if field in record:
        return record[field]
    outer, _, inner = field.partition(".")
    if inner and isinstance(record.get(outer), dict):
        return _lookup(record[outer], inner)
    raise ValueError(f"the record has no field {field!r}")


def to_records(
    values: Iterable[Numbered],
    sample: list[object],
    name: str,
    place: Callable[[int], str],
    options: ReadOptions,
    tally: Tally,
) -> Iterator[Record | Malformed]:
    """Records out of parsed values, with the fields chosen by a `sample` of them."""
    kinds: dict[str, set[type]] = {}
    for record in sample:
        for field, value in _fields(record) if isinstance(record, dict) else ():
            kinds.setdefault(field, set()).update(() if value is None else [type(value)])
    is_text = {field: str in found or not found for field, found in kinds.items()}
    asked = [field for field in (options.text_field, options.prompt_field) if field]
    fields = choose_fields(name, is_text, options, tally) if kinds else asked
    for number, value in values:
        try:
            if isinstance(value, ValueError):
                raise value
            if isinstance(value, dict) and fields:
                yield to_record([_lookup(value, field) for field in fields])
            elif value is None or (isinstance(value, str) and not fields):
                yield to_record([value])
            else:
                raise ValueError("the record is not an object with a text field")
        except ValueError as error:
            yield Malformed(place(number), str(error))
