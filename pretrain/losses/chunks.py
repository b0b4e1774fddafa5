"""Positions are projected to the vocabulary a chunk at a time, so that the logits stay small."""

from itertools import pairwise
from typing import NamedTuple

import torch

from pretrain.network.vocabulary_head import Head


class _Limits(NamedTuple):
    """`positions` are just enough for an efficient matmul. `size` is in bytes."""

    positions: int
    size: int


_ON_CPU = _Limits(positions=512, size=2**27)
_ON_GPU = _Limits(positions=4096, size=2**30)
# A rest of up to this share of a chunk joins the last one.
_LONGEST_REST = 1 / 4


def chunk_length(device_type: str, bytes_a_position: int) -> int:
    limits = _ON_CPU if device_type == "cpu" else _ON_GPU
    return max(1, min(limits.positions, limits.size // bytes_a_position))


def longest_chunk(device_type: str, vocab: int) -> int:
    """Of float32 logits."""
    return int((1 + _LONGEST_REST) * chunk_length(device_type, bytes_a_position=4 * vocab))


def chunks(count: int, head: Head, dtype: torch.dtype = torch.float32) -> list[slice]:
    """Slices that cover range(count), for the head's logits in `dtype`."""
    if count == 0:
        return []
    vocab = len(head.weight)
    usual = chunk_length(head.weight.device.type, bytes_a_position=dtype.itemsize * vocab)
    starts = range(0, max(count - int(_LONGEST_REST * usual), 1), usual)
    return [slice(start, end) for start, end in pairwise([*starts, count])]
