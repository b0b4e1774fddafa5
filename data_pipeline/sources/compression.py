"""Opening a file that may be compressed. Damage anywhere in it is an error, and never its end."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import xz
from backports import zstd

from data_pipeline.errors import UserError

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_LONGEST_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
# By the file's first bytes. The standard library's bz2 and lzma take damage after a first stream
# for the end of the file.
_OPENERS: dict[bytes, Callable[[str], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda name: pa.CompressedInputStream(name, "bz2"),
    rb"\xfd7zXZ": xz.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda name: zstd.open(
        name, options=_LONGEST_WINDOW
    ),
}
_DAMAGE = (OSError, EOFError, zlib.error, xz.XZError, zstd.ZstdError, pa.ArrowException)


def decompressor(name: str) -> Callable[[str], Any] | None:
    with Path(name).open("rb") as file:
        head = file.read(10)
    return next((opener for magic, opener in _OPENERS.items() if re.match(magic, head)), None)


@contextmanager
def open_binary(name: str) -> Iterator[IO[bytes]]:
    opener = decompressor(name)
    try:
        with Path(name).open("rb") if opener is None else opener(name) as file:
            yield file
    except _DAMAGE as error:
        if opener is None:
            raise
        raise UserError(f"{name} is damaged or cut short ({error}); get a whole copy") from None
