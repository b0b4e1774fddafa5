"""Plain text, cut into documents."""

import re
from collections.abc import Iterable, Iterator

from data_pipeline.errors import UserError
from data_pipeline.sources.records import Piece, ReadOptions, Record, Tally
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
# In decoded text every line ends in LF, and a pattern that starts with it is found much faster.
_DECODED_CUTS = [re.compile(cut.replace(LINE_END, rb"\n")) for cut in _CUTS]


def read_text(piece: Piece, options: ReadOptions, tally: Tally) -> Iterator[Record]:
    if options.prompt_field:
        raise UserError(f"{piece.source.name} is plain text, which has no --prompt-field")
    if options.wants_conversations:
        raise UserError(
            f"{piece.source.name} is plain text, and --layout chat needs JSON or a table"
        )
    separator = b""
    if options.separator or options.documents.startswith("line"):
        separator = (options.separator or "\n").encode()
        boundary = LINE_END.join(map(re.escape, separator.split(b"\n")))
        stream = TextStream(piece, options, boundaries=[boundary])
        documents = stream.split(separator)
    elif options.documents == "file":
        stream = TextStream(piece, options)
        # No UTF-8 holds this byte, so the text is one part.
        documents = stream.split(b"\xff")
    else:
        stream = TextStream(piece, options, boundaries=_CUTS, reach=LONGEST_PASSAGE)
        documents = passages(stream.blocks())
    line = 1
    for text in documents:
        if problem := stream.problem(text):
            lines_before_bad_byte = text.count(b"\n", 0, max(text.find(b"\0"), 0))
            tally.skip(stream.place(line + lines_before_bad_byte), problem, options)
        elif options.separator:
            yield Record(text.strip(b"\n"))
        else:
            yield Record(text + b"\n" if options.documents == "line-with-end" else text)
        line += text.count(b"\n") + separator.count(b"\n")


def passages(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield documents of a few kilobytes that, joined, are the text again."""
    text = b""
    start = 0
    for block in blocks:
        text = text[start:] + block
        start = 0
        while len(text) - start > LONGEST_PASSAGE:
            end = _cut(text, start, _DECODED_CUTS)
            yield text[start:end]
            start = end
    while start < len(text):
        end = _cut(text, start, _DECODED_CUTS[:1])
        yield text[start:end]
        start = end


def _cut(text: bytes, start: int, cuts: Iterable[re.Pattern[bytes]]) -> int:
    limit = min(start + LONGEST_PASSAGE, len(text))
    for cut in cuts:
        if match := cut.search(text, start + SHORTEST_PASSAGE, limit):
            return match.end()
    return limit
