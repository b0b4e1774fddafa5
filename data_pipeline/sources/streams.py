"""A file as blocks of UTF-8 with LF line ends. A byte that cannot be decoded becomes a NUL."""

import bz2
import codecs
import gzip
import io
import json
import mmap
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xz

from data_pipeline.errors import UserError
from data_pipeline.sources.records import MAX_RECORD_BYTES, OVERSIZED, Piece, ReadOptions, Source

if sys.version_info >= (3, 14):
    from compression import zstd
    from compression._common._streams import DecompressReader
else:
    from _compression import DecompressReader

    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
# By the file's first bytes. `bz2.open` and `lzma.open` take damage after a first stream for the
# end of the file.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda file: io.BufferedReader(
        DecompressReader(file, bz2.BZ2Decompressor)
    ),
    rb"\xfd7zXZ": xz.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_LONGEST_WINDOW),
}
_DAMAGE = (OSError, EOFError, zlib.error, xz.XZError, zstd.ZstdError)


def decompressor(name: str) -> Callable[[Any], Any] | None:
    with Path(name).open("rb") as file:
        head = file.read(10)
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)


@contextmanager
def open_binary(name: str) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed. Damage anywhere in it is an error, and never its end."""
    opener = decompressor(name)
    try:
        with Path(name).open("rb") as file:
            yield file if opener is None else opener(file)
    except _DAMAGE as error:
        if opener is None:
            raise
        raise UserError(f"{name} is damaged or cut short ({error}); get a whole copy") from None


BLOCK_CHARACTERS = 2**18
_COUNTED_AT_ONCE = 2**26
LINE_END = rb"(?:\r\n|\n|\r(?=[^\n]))"

_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_AS_NUL = "data_pipeline.nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", error.end))


def _encoding(source: Source, options: ReadOptions) -> str:
    with open_binary(source.name) as file:
        marked = json.detect_encoding(file.read(4))
    if marked in _MARKED:
        return marked
    # --encoding is for the files that need it, so that one run can read a mixed folder.
    return options.encoding if options.encoding and not _is_mostly_utf8(source) else "utf-8"


@cache
def _is_mostly_utf8(source: Source) -> bool:
    """Judge the bytes beyond ASCII. Detectors take UTF-8 with one bad byte for Latin-1."""
    beyond_ascii = 0
    bad = 0
    for text in _texts(source, "utf-8", errors="surrogateescape"):
        beyond_ascii += len(text) - len(text.encode("ascii", "ignore"))
        bad += len(text) - len(text.encode("utf-8", "ignore").decode())
    return beyond_ascii > 0 and bad <= beyond_ascii / 2


def can_seek(source: Source, options: ReadOptions) -> bool:
    plain = options.encoding is None and decompressor(source.name) is None
    return plain and _encoding(source, options).startswith("utf-8")


def _texts(
    source: Source, encoding: str, start: int = 0, end: int | None = None, errors: str = _AS_NUL
) -> Iterator[str]:
    with open_binary(source.name) as file:
        if start or end is not None:
            size = (source.size if end is None else end) - start
            file = pa.PythonFile(file, "r").get_stream(start, max(size, 0))
        text = io.TextIOWrapper(file, encoding, errors=errors)
        try:
            yield from iter(partial(text.read, BLOCK_CHARACTERS), "")
        except UnicodeError:
            raise UserError(
                f"{source.name} has no byte order mark; try --encoding {encoding}-le"
            ) from None


@cache
def _count_lines(source: Source, start: int, end: int) -> int:
    return sum(text.count("\n") for text in _texts(source, "utf-8", start, end))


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
        self._source = piece.source
        self._start = self._align(piece.start, boundaries, reach) if piece.start else 0
        self._end = None if piece.end is None else self._align(piece.end, boundaries, reach)
        self._encoding = "utf-8" if self._start else _encoding(piece.source, options)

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
        """Counted in stretches that later pieces share, or the cost would be quadratic."""
        offsets = range(_COUNTED_AT_ONCE, self._start, _COUNTED_AT_ONCE)
        cuts = [min(self._align(offset, [LINE_END], None), self._start) for offset in offsets]
        stretches = pairwise([0, *cuts, self._start])
        return sum(_count_lines(self._source, start, end) for start, end in stretches)

    def place(self, line: int) -> str:
        """Name the piece's line `line` (from 1) by its number in the file."""
        return f"{self.name}, line {line + (self._lines_before if self._start else 0)}"

    def problem(self, record: bytes) -> str | None:
        """Say why this part of the text is no record, if it is none."""
        if len(record) > MAX_RECORD_BYTES:
            return OVERSIZED
        if b"\0" not in record:
            return None
        return (
            f"it holds a NUL, or a byte that is not {self._encoding.removesuffix('-sig').upper()} "
            "(if the whole file is in another encoding, name that with --encoding)"
        )

    def texts(self) -> Iterator[str]:
        return _texts(self._source, self._encoding, self._start, self._end)

    def blocks(self) -> Iterator[bytes]:
        return map(str.encode, self.texts())

    def split(self, separator: bytes = b"\n") -> Iterator[bytes]:
        """Yield the text between separators, and only the start of a record past the limit."""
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
