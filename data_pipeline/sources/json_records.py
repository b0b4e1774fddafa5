"""JSON Lines and JSON arrays. A record is an object, or the text itself as a string."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import is_conversation
from data_pipeline.sources.fields import choose_fields, kind_of
from data_pipeline.sources.records import (
    MAX_RECORD_BYTES,
    OVERSIZED,
    Piece,
    ReadOptions,
    Record,
    Tally,
    first_values,
    nested_fields,
    to_record,
)
from data_pipeline.sources.streams import TextStream

# What may come before an array's first element, between two, and after the last.
_OPENING = re.compile(r"\s*\[\s*(?=\S)")
_FOLLOWING = re.compile(r"\s*(?:,\s*(?=\S)|(?=\]))")
# An object that is still open at the end of its first line, and goes on indented.
_INDENTED = re.compile(rb"\s*\{(.*[{\[,])? *\n[ \t]+\S")

# A line number, and the value there or the reason why there is none.
Numbered = tuple[int, object]


def holds_array(piece: Piece, options: ReadOptions) -> bool:
    """Tell an array from JSON Lines, whose lines may be lists too. Each comes under both names."""
    blocks = (block.lstrip() for block in TextStream(piece, options).blocks())
    if not re.match(rb'\[\s*([\[\]{"]|null|$)', next(filter(None, blocks), b"")):
        return False
    values = (value for _, value in _lines(TextStream(piece, options), Tally()))
    first = next(values)
    if isinstance(first, ValueError):
        return True
    return not is_conversation(first) and not any(True for _ in values)


def read_jsonl(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    stream = TextStream(piece, options)
    # Every piece judges the fields by the file's first records, so that all choose alike.
    head = TextStream(replace(piece, start=0, end=None), options)
    if _INDENTED.match(next(head.blocks(), b"")):
        raise UserError(
            f"{stream.name} has an object that spans lines, so it is neither JSON Lines nor an "
            "array; save its records as one of those"
        )
    values = _lines(stream, tally)
    first = first_values(_lines(head, Tally()), options)
    return to_records(values, options, tally, first=first, name=stream.name, place=stream.place)


def read_json_array(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    stream = TextStream(piece, options)
    return to_records(_elements(stream), options, tally, name=stream.name, place=stream.place)


def _lines(stream: TextStream, tally: Tally) -> Iterator[Numbered]:
    """orjson refuses NaN, which Python writes, and half a surrogate pair in any field."""
    import ujson

    for number, line in enumerate(stream.split(), start=1):
        text = line
        if line[:1] != b"{" or line[-1:] != b"}":
            # Files joined with `cat` have a mark inside.
            text = line.decode().lstrip("\ufeff").strip().encode()
        try:
            yield number, ujson.loads(text)
        except ValueError as error:
            if (problem := stream.problem(line)) or text:
                yield number, ValueError(problem or f"not valid JSON ({error})")
            else:
                tally.skipped["blank lines"] += 1


def _elements(stream: TextStream) -> Iterator[Numbered]:
    """Yield the elements of one array, without holding the file in memory.

    Only the standard decoder reads all that Python writes: ijson refuses NaN, and turns half a
    surrogate pair into "?". `json.load` would take several times the file's size in memory.
    """
    decode = json.JSONDecoder(strict=False).raw_decode
    text = ""
    start = 0
    line = 1
    before = _OPENING
    blocks = stream.texts()
    for block in chain(blocks, [""]):
        text = text[start:] + block
        start = 0
        reason = "expected ',' or ']'"
        while found := before.match(text, start):
            first = found.end()
            if text[first] == "]":
                if any(rest.strip() for rest in chain([text[first + 1 :]], blocks)):
                    raise UserError(
                        f"{stream.name}: text follows the end of its array; mend the file"
                    )
                return
            try:
                value, end = decode(text, first)
            except (ValueError, RecursionError) as error:
                # It may only be cut off by the end of the block.
                reason = getattr(error, "msg", "nested too deeply")
                break
            if block and not _FOLLOWING.match(text, end):
                break
            line += text.count("\n", start, first)
            is_sound = text.find("\0", first, end) < 0
            yield line, value if is_sound else ValueError(stream.problem(b"\0"))
            line += text.count("\n", first, end)
            start = end
            before = _FOLLOWING
        if len(text) - start > MAX_RECORD_BYTES:
            reason = OVERSIZED if reason.startswith("Unterminated") else reason
            break
    line += text.count("\n", start, found.end() if found else start)
    raise UserError(f"{stream.place(line)}: not a valid JSON array ({reason}); mend the file")


def to_records(
    values: Iterator[Numbered],
    options: ReadOptions,
    tally: Tally,
    *,
    first: list[Numbered] | None = None,
    name: str,
    place: Callable[[int], str],
) -> Iterator[Record]:
    """Yield records out of parsed values, with the fields chosen by the source's `first` ones."""
    if first is None:
        first = first_values(values, options)
        values = chain(first, values)
    by_field = defaultdict(list)
    for _, record in first:
        for field, value in nested_fields(record) if isinstance(record, dict) else ():
            by_field[field].append(value)
    kinds = {field: kind_of(values) for field, values in by_field.items()}
    fields = []
    if kinds or options.text_field:
        fields = choose_fields(name, kinds, options, tally, complete=False)
    elif options.prompt_field and first:
        raise UserError(f"{name} does not start with objects, so pass --text-field too")
    is_guess = not (options.text_field or options.wants_conversations) and "text" not in kinds
    for number, value in values:
        if is_guess and fields and isinstance(value, dict) and value.get("text"):
            raise UserError(
                f"{place(number)} has a field 'text', but the first records had their text in "
                f"{fields[0]!r}; pass --text-field"
            )
        try:
            yield _record_of(value, fields, options, tally)
        except ValueError as error:
            tally.skip(place(number), error, options)


def _record_of(value: object, fields: list[str], options: ReadOptions, tally: Tally) -> Record:
    if isinstance(value, dict) and (fields or options.wants_conversations):
        return to_record(value, fields, options, tally)
    if isinstance(value, ValueError):
        raise value
    if value is None:
        return Record(b"")
    if not fields and (isinstance(value, str) or is_conversation(value)):
        return to_record({"messages": value}, ["messages"], options, tally)
    raise ValueError("the record is not an object with a text field")
