"""Positions are projected to the vocabulary a chunk at a time, so that the logits stay small."""

from itertools import pairwise
from typing import NamedTuple

import torch


class ChunkLengths(NamedTuple):
    """The usual length is just enough for an efficient matmul."""

    usual: int
    longest: int


def chunk_lengths(device_type: str) -> ChunkLengths:
    if device_type == "cpu":
        return ChunkLengths(usual=512, longest=640)
    return ChunkLengths(usual=4096, longest=5120)


def chunks(count: int, device: torch.device) -> list[slice]:
    """Slices that cover range(count). A short rest joins the last one."""
    if count == 0:
        return []
    usual, longest = chunk_lengths(device.type)
    longest_rest = longest - usual
    starts = range(0, max(count - longest_rest, 1), usual)
    return [slice(start, end) for start, end in pairwise([*starts, count])]
