"""Random numbers without state: each one is a hash of its coordinates.

A draw named by (seed, purpose, step, row, position) is the same on any rank, in any micro-batch,
after any restart and with any version of numpy. Changing a constant here changes every run.
"""

import hashlib
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

# No training step has this number, so held-out rows get noise of their own.
EVALUATION_STEP = -1

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]
Coordinate = int | str | NDArray[np.integer]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@cache
def _number(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little")


def bits(*coordinates: Coordinate) -> NDArray[np.uint64]:
    """Return 64 random bits for each combination of the coordinates, which broadcast.

    Each coordinate picks an output of the SplitMix64 stream seeded by those before it.
    """
    state = np.zeros(1, np.uint64)
    for coordinate in coordinates:
        index = _number(coordinate) if isinstance(coordinate, str) else coordinate
        state = state + (np.array(index, ndmin=1).astype(np.uint64) + np.uint64(1)) * _GOLDEN
        state ^= state >> np.uint64(30)
        state *= np.uint64(0xBF58476D1CE4E5B9)
        state ^= state >> np.uint64(27)
        state *= np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*coordinates: Coordinate) -> Floats:
    """Draw uniformly from the open interval (0, 1), with 52 bits."""
    return ((bits(*coordinates) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def torch_seed(*coordinates: Coordinate) -> int:
    return int(bits(*coordinates)[0] >> np.uint64(1))


def permute(index: Ints, size: int, *key: Coordinate) -> Ints:
    """Say where a random permutation of range(size) sends `index`, without building it.

    A Feistel network permutes the next power of four, and is applied again to whatever lands
    outside the range. Array coordinates in `key` give each index a permutation of its own.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    keys = np.broadcast_to(bits(*key), index.shape)
    result = index.astype(np.uint64)
    outside = np.arange(len(index))
    while len(outside):
        left = result[outside] >> half
        right = result[outside] & low
        for round_key in bits(keys[outside], np.arange(6)[:, None]):
            left, right = right, left ^ (bits(round_key ^ right) & low)
        result[outside] = (left << half) | right
        outside = outside[result[outside] >= size]
    return result.astype(np.int64)


@dataclass(frozen=True)
class Draws:
    """The randomness of some `rows` out of a global batch of `batch_size`.

    Rows from several batches can be drawn together, each with its own `step`.
    """

    seed: int
    step: int | Ints
    rows: Ints
    batch_size: int

    def per_row(self, purpose: str) -> Floats:
        return uniform(self.seed, purpose, self.step, self.rows)

    def per_position(self, purpose: str, length: int) -> Floats:
        steps = np.reshape(self.step, (-1, 1))
        return uniform(self.seed, purpose, steps, self.rows[:, None], np.arange(length))

    def stratified(self, purpose: str, group: range | None = None) -> Floats:
        """Draw from (0, 1), with row i of a group of n rows inside (i / n, (i + 1) / n)."""
        group = range(self.batch_size) if group is None else group
        size = max(len(group), 1)
        return ((self.rows - group.start) % size + self.per_row(purpose)) / size
