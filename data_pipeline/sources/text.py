"""Plain text, cut into documents."""

import re
from collections.abc import Iterable, Iterator

from data_pipeline.errors import UserError
from data_pipeline.sources.records import (
    MAX_RECORD_BYTES,
    Piece,
    ReadOptions,
    Record,
    Tally,
    oversized,
)
from data_pipeline.sources.streams import LINE_END, TextStream

SHORTEST_PASSAGE = 2048
LONGEST_PASSAGE = 16384

# Text must follow a cut, so that no passage is only whitespace and gets skipped as empty.
_AFTER_BLANK_LINE = LINE_END + rb"[ \t]*" + LINE_END + rb"(?=[ \t]*\S)"
_AFTER_LINE = LINE_END + rb"(?=[ \t]*\S)"
_AFTER_WORD = rb"(?<=\S)(?= \S)"
_AFTER_CHARACTER = rb"(?=[^\x80-\xbf\n])"
# In order of preference.
_CUTS = (_AFTER_BLANK_LINE, _AFTER_LINE, _AFTER_WORD, _AFTER_CHARACTER)


def read_text(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    if options.prompt_field:
        raise UserError(f"{piece.source.name} is plain text, which has no --prompt-field")
    return map(Record, _documents(piece, options))


def _documents(piece: Piece, options: ReadOptions) -> Iterator[bytes]:
    if options.separator:
        separator = options.separator.encode()
        boundary = LINE_END.join(map(re.escape, separator.split(b"\n")))
        stream = TextStream(piece, options, boundaries=[boundary])
        for text in stream.split(separator):
            yield text.strip(b"\n")
    elif options.documents == "line":
        yield from TextStream(piece, options).split()
    elif options.documents == "line-with-end":
        for line in TextStream(piece, options).split():
            yield line + b"\n"
    elif options.documents == "file":
        yield _whole_file(piece, options)
    else:
        stream = TextStream(piece, options, boundaries=_CUTS, reach=LONGEST_PASSAGE)
        yield from passages(stream.blocks())


def _whole_file(piece: Piece, options: ReadOptions) -> bytes:
    whole = bytearray()
    for block in TextStream(piece, options).blocks():
        whole += block
        if len(whole) > MAX_RECORD_BYTES:
            raise oversized(piece.source.name)
    return bytes(whole)


def passages(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Documents of a few kilobytes that, joined, are the text again."""
    text = b""
    start = 0
    for block in blocks:
        text = text[start:] + block
        start = 0
        while len(text) - start > LONGEST_PASSAGE:
            end = _cut(text, start, _CUTS)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _cut(text, start, [_AFTER_BLANK_LINE])
        yield text[start:end]
        start = end


def _cut(text: bytes, start: int, cuts: Iterable[bytes]) -> int:
    limit = min(start + LONGEST_PASSAGE, len(text))
    for cut in cuts:
        if match := re.compile(cut).search(text, start + SHORTEST_PASSAGE, limit):
            return match.end()
    return limit
