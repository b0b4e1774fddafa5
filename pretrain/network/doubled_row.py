"""Block diffusion's one pass over a row of 2L tokens: the noisy row, and then the clean one.

Both halves have the positions 0 to L - 1. A noisy token sees its own noisy block, and the clean
blocks before it. A clean token sees the clean blocks up to its own, and nothing noisy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .sight import Pattern, Sight

# Queries are taken in stretches of about this many, each with only the keys that it may see.
_STRETCH = 256
_flex_is_chosen = False


def stretches(length: int, block_length: int) -> tuple[int, ...]:
    """Their lengths. Each holds whole blocks."""
    size = block_length * max(1, _STRETCH // block_length)
    return tuple(min(size, length - start) for start in range(0, length, size))


def keys_computed(length: int, block_length: int) -> tuple[float, float]:
    """The mean number of scores that `DoubledSight` computes for a noisy and for a clean query."""
    sizes = torch.tensor(stretches(length, block_length), device="cpu")
    clean = int(sizes @ sizes.cumsum(0)) / length
    return clean + int(sizes @ sizes) / length, clean


def sees(query: Tensor, key: Tensor, *, length: int, block_length: int) -> Tensor:
    """For places in the doubled row that broadcast."""
    query_block = query % length // block_length
    key_block = key % length // block_length
    in_own_half = (query >= length) == (key >= length)
    return (in_own_half & (key_block == query_block)) | (
        (key >= length) & (key_block < query_block)
    )


@contextmanager
def flex_attention_chosen() -> Iterator[None]:
    """Meanwhile, doubled rows without segments take FlexAttention."""
    global _flex_is_chosen
    before, _flex_is_chosen = _flex_is_chosen, True
    try:
        yield
    finally:
        _flex_is_chosen = before


@cache
def _flex_masks(length: int, block_length: int, device: torch.device) -> tuple[Any, Any]:
    """For all queries, and for the noisy ones."""
    from torch.nn.attention.flex_attention import create_block_mask

    def rule(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(query, key, length=length, block_length=block_length)

    whole, noisy = (
        create_block_mask(rule, None, None, queries, 2 * length, device=device)
        for queries in (2 * length, length)
    )
    return whole, noisy


@cache
def _flex_attention(device_type: str) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Only its compiled form is a fused kernel, and a CPU has none with a backward pass.
    return torch.compile(flex_attention, dynamic=False) if device_type == "cuda" else flex_attention


class DoubledSight(NamedTuple):
    """`mask` is [B or 1, 1, 2L, 2L]. With `noisy_only`, the clean half's output is zero."""

    mask: Tensor
    stretches: tuple[int, ...]
    noisy_only: bool = False
    flex: tuple[Any, tuple[Any, Any]] | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Over heads [B, H, 2L, D]."""
        length = q.shape[2] // 2
        if self.flex is None:
            mixed = self._by_stretches(q, k, v)
        else:
            attention, (whole, noisy) = self.flex
            mixed = attention(
                q[:, :, :length] if self.noisy_only else q,
                k,
                v,
                block_mask=noisy if self.noisy_only else whole,
                enable_gqa=k.shape[1] < q.shape[1],
            )
        return F.pad(mixed, (0, 0, 0, length)) if self.noisy_only else mixed

    def _by_stretches(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        count = len(self.stretches)
        sizes = 2 * self.stretches
        queries, keys, values, masks = (x.split(sizes, dim=2) for x in (q, k, v, self.mask))
        outputs = []
        for number in range(count if self.noisy_only else 2 * count):
            clean_so_far = range(count, count + number % count + 1)
            seen = [number, *clean_so_far] if number < count else clean_so_far
            columns = masks[number].split(sizes, dim=3)
            sight = Sight(mask=torch.cat([columns[each] for each in seen], dim=3))
            own_keys = torch.cat([keys[each] for each in seen], dim=2)
            own_values = torch.cat([values[each] for each in seen], dim=2)
            outputs.append(sight.attend(queries[number], own_keys, own_values))
        return torch.cat(outputs, dim=2)


def doubled_sight(
    pattern: Pattern, segments: Tensor | None, length: int, device: torch.device
) -> DoubledSight:
    """`segments` are [B, 2L], as in a `Placement`."""
    places = torch.arange(2 * length, device=device)
    mask = sees(places[:, None], places, length=length, block_length=pattern.block_length)[None]
    flex = None
    if segments is not None:
        theirs = segments[:, None, :]
        # Padding sees itself, so it is never NaN.
        mask = (mask & (segments[..., None] == theirs) & (theirs != 0)) | (
            places[:, None] == places
        )
    elif _flex_is_chosen:
        flex = _flex_attention(device.type), _flex_masks(length, pattern.block_length, device)
    return DoubledSight(mask[:, None], stretches(length, pattern.block_length), flex=flex)


def doubled_documents(ends: Tensor, block_length: int) -> Tensor:
    """The number of each token's document [B, 2L], from where both halves show a document's end.

    A noisy token knows of the clean ends before its block, and of the shown ones inside it.
    """
    noisy, clean = F.pad(ends.unflatten(1, (2, -1)).cumsum(2), (1, 0)).unbind(1)
    starts = torch.arange(ends.shape[1] // 2, device=ends.device) // block_length * block_length
    return torch.cat([clean[:, starts] + noisy[:, 1:] - noisy[:, starts], clean[:, 1:]], dim=1)
