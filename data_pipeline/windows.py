"""Stretches of consecutive tokens, compared by a 64-bit hash."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from data_pipeline.shards import Array, Bools, Documents

# The usual n-gram of contamination studies.
OVERLAP_WINDOW = 13
# Few enough to stay in the processor's cache.
_AT_ONCE = 2**16
BASE = 0x9E3779B97F4A7C15

Hashes = NDArray[np.uint64]


def window_hashes(ids: Array, length: int) -> Hashes:
    """Hash each window: a polynomial in its tokens, built up by doubling."""
    if length == 1:
        # The factor spreads the last token over the high bits too.
        return ids.astype(np.uint64) * np.uint64(BASE)
    if length % 2:
        left = window_hashes(ids, length - 1)
        right = window_hashes(ids, 1)
        right_length = 1
    else:
        right_length = length // 2
        left = right = window_hashes(ids, right_length)
    right = right[length - right_length :]
    return left[: len(right)] * np.uint64(pow(BASE, right_length, 2**64)) + right


def hashes_at(ids: Array, starts: Array, lengths: Array) -> Hashes:
    """Take the same polynomial of a few short stretches of any lengths."""
    hashes = np.zeros(len(starts), np.uint64)
    for place in range(lengths.max(initial=0)):
        longer = np.flatnonzero(lengths > place)
        tokens = ids[starts[longer] + place].astype(np.uint64)
        hashes[longer] = (hashes[longer] + tokens) * np.uint64(BASE)
    return hashes


def is_within_a_document(documents: Documents, starts: Array, window: int, *, eos: bool) -> Bools:
    return starts + window <= documents.offsets[documents.owners(starts) + 1] - eos


class HashSearch:
    """Some hashes to look for. A table of their high bits rules out most others without a search.

    `places` has the place in `distinct` of each hash as it was given.
    """

    def __init__(self, hashes: Hashes) -> None:
        self.distinct, self.places = np.unique(hashes, return_inverse=True)
        bits = len(self.distinct).bit_length() + 4
        self._shift = np.uint64(64 - bits)
        self._may_be_sought = np.zeros(2**bits, bool)
        self._may_be_sought[self.distinct >> self._shift] = True

    def find(self, hashes: Hashes) -> tuple[Array, Array]:
        """Return the indices of those that are sought, and their places in `distinct`."""
        indices = np.flatnonzero(self._may_be_sought[(hashes >> self._shift).view(np.int64)])
        indices = indices[hashes[indices].argsort()]
        places = self.distinct.searchsorted(hashes[indices]).clip(max=len(self.distinct) - 1)
        equal = self.distinct[places] == hashes[indices]
        return indices[equal], places[equal]

    def find_windows(self, ids: Array, length: int) -> Iterator[tuple[Array, Array]]:
        """Yield the starts of sought windows and their places in `distinct`, some at a time."""
        for first in range(0, len(ids), _AT_ONCE):
            hashes = window_hashes(ids[first : first + _AT_ONCE + length - 1], length)
            starts, places = self.find(hashes)
            yield first + starts, places
