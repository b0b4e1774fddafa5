"""A tokenizer needs about a hundred bytes for each byte of a text, so a long one goes in parts."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from data_pipeline.vocabulary.backends import Encoded

PART_BYTES = 2**20
_CONTEXT_BYTES = 1024
_TRIES = 16
# Before whitespace or punctuation that follows neither. The last two are Chinese.
_CUT = re.compile(rb"(?<=[^\s.,;])(?=[\s.,;]|\xe3\x80[\x81\x82])")

Encode = Callable[[Sequence[bytes]], Encoded]


def encode_in_parts(texts: Sequence[bytes], encode: Encode) -> Encoded:
    if max(map(len, texts)) <= 2 * PART_BYTES:
        return encode(texts)
    by_text = [[encode([part]).ids for part in _parts(text, encode)] for text in texts]
    lengths = np.array([sum(map(len, parts)) for parts in by_text])
    return Encoded(np.concatenate([ids for parts in by_text for ids in parts]), lengths)


def _parts(text: bytes, encode: Encode) -> Iterator[bytes]:
    """A stretch with no safe cut stays whole."""
    start = 0
    for near in range(PART_BYTES, len(text) - PART_BYTES, PART_BYTES):
        cuts = (found.end() for found in _CUT.finditer(text, near, near + PART_BYTES // 2))
        safe = next(
            (cut for cut in islice(cuts, _TRIES) if _changes_no_id(text, cut, encode)), None
        )
        if safe is not None:
            yield text[start:safe]
            start = safe
    yield text[start:]


def _changes_no_id(text: bytes, cut: int, encode: Encode) -> bool:
    left = text[cut - _CONTEXT_BYTES : cut].decode(errors="ignore").encode()
    right = text[cut : cut + _CONTEXT_BYTES].decode(errors="ignore").encode()
    return np.array_equal(encode([left, right]).ids, encode([left + right]).ids)
