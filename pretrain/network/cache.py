"""Keys and values kept between the calls of left-to-right decoding."""

from typing import Protocol

from torch import Tensor


class Cache(Protocol):
    def advance(self, positions: int) -> int:
        """Begin a network call on `positions` new positions; returns the first one's index."""

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the next execution's k and v [B, H, new, D]; returns all of them so far."""


class KeyValueCache:
    """One entry per layer *execution*: each loop of a shared block has keys of its own."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[tuple[Tensor, Tensor]] = []
        self._execution = 0
        self._start = 0
        self.length = 0

    def advance(self, positions: int) -> int:
        self._execution = 0
        self._start = self.length
        self.length += positions
        return self._start

    def forget_from(self, position: int) -> None:
        self.length = position

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._execution == len(self._entries):
            shape = (*k.shape[:2], self._capacity, k.shape[3])
            self._entries.append((k.new_empty(shape), v.new_empty(shape)))
        keys, values = self._entries[self._execution]
        self._execution += 1
        keys[:, :, self._start : self.length] = k
        values[:, :, self._start : self.length] = v
        return keys[:, :, : self.length], values[:, :, : self.length]
