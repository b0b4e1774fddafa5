"""A file as blocks of UTF-8 with LF line ends. A byte that cannot be decoded becomes a NUL."""

import codecs
import io
import mmap
import re
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from data_pipeline.sources.compression import decompressor, open_binary
from data_pipeline.sources.records import MAX_RECORD_BYTES, OVERSIZED, Piece, ReadOptions

BLOCK_CHARACTERS = 2**20
LINE_END = rb"(?:\r\n|\n|\r(?=[^\n]))"

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_AS_NUL = "data_pipeline.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def _marked_encoding(name: str) -> str | None:
    with open_binary(name) as file:
        head = file.read(4)
    return next((encoding for marks, encoding in _MARKS.items() if head.startswith(marks)), None)


def can_seek(name: str, options: ReadOptions) -> bool:
    plain = options.encoding is None and decompressor(name) is None
    return plain and _marked_encoding(name) in (None, "utf-8-sig")


def _texts(name: str, encoding: str, start: int = 0, end: int | None = None) -> Iterator[str]:
    with open_binary(name) as file:
        if start or end is not None:
            size = (Path(name).stat().st_size if end is None else end) - start
            file = pa.OSFile(name).get_stream(start, max(size, 0))
        text = io.TextIOWrapper(file, encoding, errors=_AS_NUL)
        yield from iter(partial(text.read, BLOCK_CHARACTERS), "")


class TextStream:
    """The text of a piece, whose ends move forward to the next match of a `boundary` pattern.

    Neighbouring pieces move their common end alike, so each byte belongs to exactly one.
    """

    def __init__(
        self,
        piece: Piece,
        options: ReadOptions,
        *,
        boundaries: Sequence[bytes] = (LINE_END,),
        reach: int | None = None,
    ) -> None:
        self.name = piece.source.name
        self._start = self._align(piece.start, boundaries, reach) if piece.start else 0
        self._end = None if piece.end is None else self._align(piece.end, boundaries, reach)
        self._encoding = (None if self._start else _marked_encoding(self.name)) or "utf-8"
        # --encoding is for the files that need it, so that one run can read a mixed folder.
        if options.encoding and self._encoding == "utf-8":
            has_bad_bytes = any("\0" in text for text in _texts(self.name, "utf-8"))
            if has_bad_bytes or not self._has_utf8_beyond_ascii:
                self._encoding = options.encoding

    @cached_property
    def _has_utf8_beyond_ascii(self) -> bool:
        return not all(text.isascii() for text in _texts(self.name, "utf-8"))

    def _align(self, offset: int, boundaries: Sequence[bytes], reach: int | None) -> int:
        with (
            Path(self.name).open("rb") as file,
            mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_READ) as content,
        ):
            for boundary in boundaries:
                limit = len(content) if reach is None else offset + reach
                if match := re.compile(boundary).search(content, offset, limit):
                    return match.end()
            return len(content)

    @cached_property
    def _lines_before(self) -> int:
        return sum(text.count("\n") for text in _texts(self.name, "utf-8", 0, self._start))

    def place(self, line: int) -> str:
        """Names the piece's line `line` (from 1) by its number in the file."""
        return f"{self.name}, line {line + (self._lines_before if self._start else 0)}"

    def problem(self, record: bytes) -> str | None:
        """Why this part of the text is no record, if it is none."""
        if len(record) > MAX_RECORD_BYTES:
            return OVERSIZED
        if b"\0" not in record:
            return None
        reason = (
            f"it holds a NUL, or a byte that is not {self._encoding.removesuffix('-sig').upper()}"
        )
        # Another encoding would garble the UTF-8 in the rest of the file.
        if self._encoding == "utf-8" and not self._has_utf8_beyond_ascii:
            reason += " (if the whole file is in another encoding, name that with --encoding)"
        return reason

    def blocks(self) -> Iterator[bytes]:
        return map(str.encode, _texts(self.name, self._encoding, self._start, self._end))

    def split(self, separator: bytes = b"\n") -> Iterator[bytes]:
        """The text between separators. Of a record past the limit, only the start is given."""
        rest = b""
        is_dropping = False
        for block in self.blocks():
            *whole, rest = (rest + block).split(separator)
            if whole:
                yield from whole[1:] if is_dropping else whole
                is_dropping = False
            if len(rest) > MAX_RECORD_BYTES + len(separator) and not is_dropping:
                yield rest
                is_dropping = True
            if is_dropping:
                rest = rest[-len(separator) :]
        if rest and not is_dropping:
            yield rest
