"""A file as blocks of UTF-8 with LF line ends, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from data_pipeline.errors import UserError
from data_pipeline.sources.records import MAX_RECORD_BYTES, Piece, ReadOptions, oversized

BLOCK_BYTES = 2**20
LINE_END = rb"(?:\r\n|\n|\r(?=[^\n]))"

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def _open_zstd(name: str) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(pa.OSFile(name), "zstd"))


_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
}


def decompressor(name: str) -> Any:
    """The function that opens this compressed file, or None. The content decides, not the name."""
    with Path(name).open("rb") as file:
        head = file.read(10)
    for magic, opener in _COMPRESSIONS.items():
        if re.match(magic, head):
            return opener
    return None


@contextmanager
def open_binary(name: str) -> Iterator[IO[bytes]]:
    opener = decompressor(name)
    if opener is None:
        with Path(name).open("rb") as file:
            yield file
        return
    try:
        with opener(name) as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} is damaged or cut short ({error}); get a whole copy") from None


def _marked_encoding(name: str) -> str | None:
    with open_binary(name) as file:
        head = file.read(4)
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    return None


def _is_evidently_utf8(name: str) -> bool:
    """Valid UTF-8 beyond ASCII, which text in another encoding all but never is."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    beyond_ascii = False
    with open_binary(name) as file:
        try:
            while block := file.read(BLOCK_BYTES):
                if "\0" in decoder.decode(block):
                    return False
                if not block.isascii():
                    beyond_ascii = True
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return False
    return beyond_ascii


def _encoding(name: str, options: ReadOptions) -> str:
    """--encoding is for the files that need it, so that one run can read a mixed folder."""
    if marked := _marked_encoding(name):
        return marked
    if options.encoding is None or _is_evidently_utf8(name):
        return "utf-8"
    return options.encoding


def can_seek(name: str, options: ReadOptions) -> bool:
    plain = options.encoding is None and decompressor(name) is None
    return plain and _marked_encoding(name) in (None, "utf-8-sig")


def _holds_nothing_back(decoder: io.IncrementalNewlineDecoder) -> bool:
    """Whether it is between characters, and is not waiting to see what follows a CR."""
    return decoder.getstate() == (b"", 0)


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
        reach: int = MAX_RECORD_BYTES,
    ) -> None:
        self.name = piece.source.name
        self._encoding = _encoding(self.name, options)
        self._start = self._align(piece.start, boundaries, reach) if piece.start else 0
        self._end = None if piece.end is None else self._align(piece.end, boundaries, reach)
        self._lines_before: int | None = None

    def _align(self, offset: int, boundaries: Sequence[bytes], reach: int) -> int:
        with (
            Path(self.name).open("rb") as file,
            mmap.mmap(file.fileno(), length=0, access=mmap.ACCESS_READ) as content,
        ):
            for boundary in boundaries:
                if match := re.compile(boundary).search(content, offset, offset + reach):
                    return match.end()
            if offset + reach < len(content):
                raise oversized(f"{self.name}, near byte {offset:,}")
            return len(content)

    def place(self, line: int) -> str:
        """Names the piece's line `line` (from 1) by its number in the file."""
        if self._lines_before is None:
            before = self._read(start=0, end=self._start)
            self._lines_before = sum(block.count(b"\n") for block in before)
        return f"{self.name}, line {self._lines_before + line}"

    def blocks(self) -> Iterator[bytes]:
        return self._read(self._start, self._end)

    def _read(self, start: int, end: int | None) -> Iterator[bytes]:
        encoding = self._encoding.removesuffix("-sig") if start else self._encoding
        characters = codecs.getincrementaldecoder(encoding)()
        decoder = io.IncrementalNewlineDecoder(characters, translate=True)
        position = start
        with open_binary(self.name) as file:
            if start:
                file.seek(start)
            while True:
                size = BLOCK_BYTES if end is None else min(BLOCK_BYTES, end - position)
                raw = file.read(size)
                starts_whole = _holds_nothing_back(decoder)
                text = self._decode(decoder, raw, position)
                ends_whole = _holds_nothing_back(decoder)
                # A block of whole UTF-8 characters without CR needs no encoding again.
                if encoding == "utf-8" and starts_whole and ends_whole and b"\r" not in raw:
                    yield raw
                else:
                    yield text.encode()
                if not raw:
                    return
                position += len(raw)

    def _decode(self, decoder: io.IncrementalNewlineDecoder, raw: bytes, position: int) -> str:
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            encoding = self._encoding.removesuffix("-sig").upper()
            near = position + getattr(error, "start", 0)
            raise UserError(
                f"{self.name} is not {encoding} text (near byte {near:,}); "
                "name its encoding, such as --encoding latin-1"
            ) from None
        if "\0" in text:
            raise UserError(
                f"{self.name} holds NUL bytes, so it is binary or in another encoding; "
                "check --format, or pass for example --encoding utf-16-le"
            )
        return text

    def split(self, separator: bytes = b"\n") -> Iterator[bytes]:
        """The text between separators, without reading far past the record limit."""
        rest = b""
        lines = 1
        for block in self.blocks():
            *whole, rest = (rest + block).split(separator)
            first = whole[0] if whole else rest
            if len(first) > MAX_RECORD_BYTES:
                raise oversized(self.place(lines))
            yield from whole
            if separator == b"\n":
                lines += len(whole)
            else:
                lines += block.count(b"\n")
        if rest:
            yield rest
