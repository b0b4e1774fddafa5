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

# In order of preference: after blank lines, a line, a word, a character. Text must follow, so
# that no passage is only whitespace and gets skipped as empty.
_CUTS = (
    LINE_END + rb"[ \t]*" + LINE_END + rb"(?=[ \t]*\S)",
    LINE_END + rb"(?=[ \t]*\S)",
    rb"(?<=\S)(?= \S)",
    rb"(?=[^\x80-\xbf\n])",
)


def read_text(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    if options.prompt_field:
        raise UserError(f"{piece.source.name} is plain text, which has no --prompt-field")
    return map(Record, _documents(piece, options))


def _documents(piece: Piece, options: ReadOptions) -> Iterator[bytes]:
    if options.separator:
        separator = options.separator.encode()
        boundary = LINE_END.join(map(re.escape, separator.split(b"\n")))
        for text in TextStream(piece, options, [boundary]).split(separator):
            yield text.strip(b"\n")
    elif options.documents == "line":
        yield from TextStream(piece, options).split()
    elif options.documents == "line-with-end":
        yield from (line + b"\n" for line in TextStream(piece, options).split())
    elif options.documents == "file":
        whole = bytearray()
        for block in TextStream(piece, options).blocks():
            whole += block
            if len(whole) > MAX_RECORD_BYTES:
                raise oversized(piece.source.name)
        yield bytes(whole)
    else:
        yield from passages(TextStream(piece, options, _CUTS, LONGEST_PASSAGE).blocks())


def passages(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Documents of a few kilobytes that, joined, are the text again."""
    text, start = b"", 0
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > LONGEST_PASSAGE:
            end = _cut(text, start, _CUTS)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _cut(text, start, _CUTS[:1])
        yield text[start:end]
        start = end


def _cut(text: bytes, start: int, cuts: Iterable[bytes]) -> int:
    limit = min(start + LONGEST_PASSAGE, len(text))
    for cut in cuts:
        if match := re.compile(cut).search(text, start + SHORTEST_PASSAGE, limit):
            return match.end()
    return limit
