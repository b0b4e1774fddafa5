"""This rank's share of the parameters, laid out as ZeRO lays out its float32 master weights.

Anything else with one number per parameter (Adam's moments, an average) is kept in the same
layout. It is then as small as ZeRO's own state, and one piece of code saves and restores it all.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer, frozen_network
from pretrain.ranks import Ranks

Sharded = list[Tensor]
_BUCKET_ELEMENTS = 2**20


class Fragment(NamedTuple):
    """Elements [start, start + size) of a parameter lie at `offset` in flat tensor `group`."""

    group: int
    offset: int
    start: int
    size: int

    def of(self, sharded: Sharded) -> Tensor:
        return sharded[self.group].narrow(0, self.offset, self.size)

    def within(self, whole: Tensor) -> Tensor:
        return whole.view(-1).narrow(0, self.start, self.size)


@dataclass(frozen=True)
class Partition:
    shapes: Mapping[str, torch.Size]
    fragments: Mapping[str, Fragment]
    ranks: Ranks

    def gather(self, tensors: Sequence[tuple[Sharded, str]], to: int) -> Iterator[Tensor]:
        """Yield the whole tensors, on the device of rank `to`. Every rank must go through this.

        Small ones share a collective. The other ranks get none of them.
        """
        bucket: list[tuple[Sharded, str]] = []
        size = 0
        for sharded, name in tensors:
            if bucket and size + self.shapes[name].numel() > _BUCKET_ELEMENTS:
                yield from self._gather_at_once(bucket, to)
                bucket, size = [], 0
            bucket.append((sharded, name))
            size += self.shapes[name].numel()
        yield from self._gather_at_once(bucket, to)

    def _gather_at_once(self, bucket: Sequence[tuple[Sharded, str]], to: int) -> Iterator[Tensor]:
        sizes = [self.shapes[name].numel() for _, name in bucket]
        buffer = torch.zeros(sum(sizes), device=self.ranks.device)
        wholes = buffer.split(sizes)
        for whole, (sharded, name) in zip(wholes, bucket, strict=True):
            if fragment := self.fragments.get(name):
                fragment.within(whole).copy_(fragment.of(sharded))
        if self.ranks.world > 1:
            # Added as integers, the other ranks' zeros leave every bit as it is.
            dist.reduce(buffer.view(torch.int32), to)
        if self.ranks.rank == to:
            for whole, (_, name) in zip(wholes, bucket, strict=True):
                # Tensors that are saved together may not share their memory.
                yield (whole.clone() if len(bucket) > 1 else whole).view(self.shapes[name])

    def scatter(self, sharded: Sharded, whole: Callable[[str], Tensor]) -> None:
        for name, fragment in self.fragments.items():
            fragment.of(sharded).copy_(fragment.within(whole(name)))


class Replica:
    """A plain, frozen copy of the network on every rank, filled from sharded weights."""

    def __init__(self, config: NetworkConfig, partition: Partition, dtype: torch.dtype) -> None:
        device = partition.ranks.device
        self.network: LoopedTransformer = frozen_network(config, device, dtype)
        self._partition = partition
        self._weights = self.network.weights()
        # One buffer makes a refresh one collective. Each tensor starts on a 128-byte boundary.
        sizes = [math.ceil(weight.numel() / 64) * 64 for weight in self._weights.values()]
        self._buffer = torch.zeros(sum(sizes), device=device, dtype=dtype)
        for weight, part in zip(self._weights.values(), self._buffer.split(sizes), strict=True):
            weight.data = part[: weight.numel()].view_as(weight)

    def fill(self, sharded: Sharded) -> LoopedTransformer:
        shared = self._partition.ranks.world > 1
        if shared:
            self._buffer.zero_()
        for name, fragment in self._partition.fragments.items():
            fragment.within(self._weights[name]).copy_(fragment.of(sharded))
        if shared:
            dist.all_reduce(self._buffer)
        return self.network
