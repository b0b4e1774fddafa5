"""Opening a file that may be compressed. Damage anywhere in it is an error, and never its end."""

import bz2
import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import xz

from data_pipeline.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
    from compression._common._streams import DecompressReader
else:
    from _compression import DecompressReader

    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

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
    opener = decompressor(name)
    try:
        with Path(name).open("rb") as file:
            yield file if opener is None else opener(file)
    except _DAMAGE as error:
        if opener is None:
            raise
        raise UserError(f"{name} is damaged or cut short ({error}); get a whole copy") from None
