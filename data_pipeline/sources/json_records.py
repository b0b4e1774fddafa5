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
_SPACE = re.compile(r"\s+")

# A line number, and the value there or the reason why there is none.
Numbered = tuple[int, object]


def holds_array(piece: Piece, options: ReadOptions) -> bool:
    """A .json file is an array or, as many corpora have it, JSON Lines."""
    for block in TextStream(piece, options).blocks():
        if text := block.lstrip():
            return text.startswith(b"[")
    return False


def read_jsonl(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record | Malformed]:
    stream = TextStream(piece, options)
    # Every piece judges the fields by the file's first records, so that all choose alike.
    head = TextStream(replace(piece, start=0, end=None), options)
    sample = [value for _, value in islice(_lines(head, Tally()), SAMPLED_RECORDS)]
    values = _lines(stream, tally)
    return to_records(values, options, tally, sample=sample, name=stream.name, place=stream.place)


def read_json_array(
    piece: Piece, options: ReadOptions, tally: Tally
) -> Iterator[Record | Malformed]:
    stream = TextStream(piece, options)
    values = _ArrayReader(stream).elements()
    head = list(islice(values, SAMPLED_RECORDS))
    sample = [value for _, value in head]
    return to_records(
        chain(head, values), options, tally, sample=sample, name=stream.name, place=stream.place
    )


def _lines(stream: TextStream, tally: Tally) -> Iterator[Numbered]:
    import orjson

    for number, line in enumerate(stream.split(), start=1):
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
                reason = getattr(error, "msg", error)
                yield number, ValueError(f"not valid JSON ({reason})")


class _ArrayReader:
    """Reads the elements of one array, without holding the file in memory."""

    def __init__(self, stream: TextStream) -> None:
        self._stream = stream
        self._blocks = stream.blocks()
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0
        self._line = 1

    def elements(self) -> Iterator[Numbered]:
        expected = "["
        mark = self._peek()
        while mark == expected:
            self._move_to(self._position + 1)
            mark = self._peek()
            if mark == "]":
                break
            value, end = self._decode()
            yield self._line, value
            self._move_to(end)
            expected = ","
            mark = self._peek()
        if mark != "]":
            raise self._broken(f"expected {expected!r} or ']'")
        self._move_to(self._position + 1)
        if self._peek():
            raise self._broken("text follows its end")

    def _decode(self) -> tuple[object, int]:
        """The value that starts here, and where it ends."""
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # An error at the end of what has been read may only be a record cut in two.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not cut:
                    self._move_to(error.pos)
                    raise self._broken(error.msg) from None
                if not self._read_more():
                    raise self._broken(error.msg) from None
            except RecursionError:
                raise self._broken("nested too deeply") from None

    def _peek(self) -> str:
        """Passes over whitespace. Returns the next character, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            if space:
                self._move_to(space.end())
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def _read_more(self) -> bool:
        """Returns whether the file had more."""
        if len(self._text) - self._position > MAX_RECORD_BYTES:
            raise oversized(self._stream.place(self._line))
        block = next(self._blocks, None)
        if block is None:
            return False
        self._text = self._text[self._position :] + block.decode()
        self._position = 0
        return True

    def _move_to(self, end: int) -> None:
        self._line += self._text.count("\n", self._position, end)
        self._position = end

    def _broken(self, reason: str) -> UserError:
        place = self._stream.place(self._line)
        return UserError(f"{place}: not a valid JSON array ({reason}); mend the file")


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


def _text_fields(sample: list[object]) -> dict[str, bool]:
    """A field holds text if the sample has a string there, or nothing but nulls."""
    kinds: dict[str, set[type]] = {}
    for record in sample:
        if not isinstance(record, dict):
            continue
        for field, value in _fields(record):
            found = kinds.setdefault(field, set())
            if value is not None:
                found.add(type(value))
    return {field: str in found or not found for field, found in kinds.items()}


def to_records(
    values: Iterable[Numbered],
    options: ReadOptions,
    tally: Tally,
    *,
    sample: list[object],
    name: str,
    place: Callable[[int], str],
) -> Iterator[Record | Malformed]:
    """Records out of parsed values, with the fields chosen by a `sample` of them."""
    is_text = _text_fields(sample)
    fields = choose_fields(name, is_text, options, tally) if is_text else options.asked_fields
    for number, value in values:
        try:
            yield _record_of(value, fields)
        except ValueError as error:
            yield Malformed(place(number), reason=str(error))


def _record_of(value: object, fields: list[str]) -> Record:
    if isinstance(value, ValueError):
        raise value
    if isinstance(value, dict) and fields:
        return to_record([_lookup(value, field) for field in fields])
    if value is None or (isinstance(value, str) and not fields):
        return to_record([value])
    raise ValueError("the record is not an object with a text field")
