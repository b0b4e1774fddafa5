"""Reveal every other position, and then the rest, each time in some parts from the left."""

from collections.abc import Iterator

from pretrain.extend import Call, Process


def interleaved(process: Process, *, parts: int = 2) -> Iterator[Call]:
    rank = process.free.cumsum(1) - 1
    part_of = rank * parts // process.length
    for parity in (0, 1):
        for part in range(parts):
            yield Call(process.free & (rank % 2 == parity) & (part_of == part))
