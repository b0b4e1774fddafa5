"""Block diffusion's one pass over a row of 2L tokens: the noisy row, and then the clean one.

Both halves have the positions 0 to L - 1. A noisy token sees its own noisy block, and the clean
blocks before it. A clean token sees the clean blocks up to its own, and nothing noisy. In a network
that drafts, it sees only the clean tokens up to itself.
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pretrain.network.attention import AttentionMask, within_segments
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs

# Queries are taken in stretches of about this many, each with only the keys that it may see.
_STRETCH = 256
# Each stretch has its own mask and its own copy of the keys, which together grow with L squared.
# A row of more stretches than this makes them again in the backward pass, and so keeps none.
MOST_KEPT_STRETCHES = 4
_FLEX_TILE = 128


def doubled(inputs: Inputs, clean: Tensor) -> Inputs:
    """Return the noisy rows followed by the clean ones, which lie alike and have no noise."""
    length = clean.shape[1]
    position_ids = inputs.position_ids
    if position_ids is None:
        position_ids = torch.arange(length, device=clean.device)[None]
    sigma = inputs.sigma
    if sigma is not None:
        sigma = F.pad(sigma.view(len(sigma), -1).expand(-1, length), (0, length))
    return replace(
        inputs,
        ids=torch.cat([inputs.ids, clean], dim=1),
        attended=None if inputs.attended is None else inputs.attended.repeat(1, 2),
        sigma=sigma,
        position_ids=position_ids.repeat(1, 2),
    )


def stretches(length: int, block_length: int) -> tuple[int, ...]:
    """Return the lengths of a row's stretches, each of which holds whole blocks."""
    size = block_length * max(1, _STRETCH // block_length)
    return tuple(min(size, length - start) for start in range(0, length, size))


def keys_computed(length: int, block_length: int) -> tuple[float, float]:
    """Return the mean number of scores that are computed for a noisy and for a clean query."""
    sizes = torch.tensor(stretches(length, block_length), device="cpu")
    clean = int(sizes @ sizes.cumsum(0)) / length
    return clean + int(sizes @ sizes) / length, clean


def sees(query: Tensor, key: Tensor, *, length: int, pattern: Pattern) -> Tensor:
    """Say whether each query sees each key. Both are columns of the doubled row, and broadcast."""
    query_block = query % length // pattern.noisy_length
    key_block = key % length // pattern.noisy_length
    in_own_block = ((query >= length) == (key >= length)) & (key_block == query_block)
    if pattern.is_causal:
        in_own_block = in_own_block & ((query < length) | (key <= query))
    return in_own_block | ((key >= length) & (key_block < query_block))


@cache
def _flex_masks(length: int, pattern: Pattern, device: torch.device) -> tuple[Any, Any]:
    """Return FlexAttention's masks for all queries, and for the noisy ones alone."""
    from torch.nn.attention.flex_attention import BlockMask

    def rule(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(query, key, length=length, pattern=pattern)

    def block_mask(queries: int) -> BlockMask:
        """Go by one row of tiles at a time. `create_block_mask` would make a dense mask."""
        keys = torch.arange(2 * length, device=device)
        counts = []
        for own in keys[:queries].split(_FLEX_TILE):
            seen = sees(own[:, None], keys, length=length, pattern=pattern).sum(0)
            counts.append(F.pad(seen, (0, -len(keys) % _FLEX_TILE)).view(-1, _FLEX_TILE).sum(1))
        pairs = torch.stack(counts)[None, None]
        is_full = pairs == _FLEX_TILE**2
        return BlockMask.from_kv_blocks(
            *_listed((pairs > 0) & ~is_full),
            *_listed(is_full),
            BLOCK_SIZE=_FLEX_TILE,
            mask_mod=rule,
            seq_lengths=(queries, 2 * length),
        )

    return block_mask(2 * length), block_mask(length)


def _listed(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the number of set tiles in each row, and the columns with those first."""
    columns = tiles.int().argsort(dim=-1, descending=True, stable=True)
    return tiles.sum(-1).int(), columns.int()


@cache
def _flex_attention(device_type: str) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Only its compiled form is a fused kernel, and a CPU has none with a backward pass.
    return torch.compile(flex_attention, dynamic=False) if device_type == "cuda" else flex_attention


class DoubledRowMask(NamedTuple):
    """The mask of a doubled row. `segments` are [B, 2L]. `noisy_only` zeroes the clean output."""

    segments: Tensor | None
    pattern: Pattern
    stretches: tuple[int, ...]
    noisy_only: bool = False
    flex: tuple[Any, tuple[Any, Any]] | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend over heads [B, H, 2L, D]."""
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
        queries, keys, values = (x.split(sizes, dim=2) for x in (q, k, v))
        places = torch.arange(q.shape[2], device=q.device).split(sizes)

        def of_stretch(number: int) -> Tensor:
            clean_so_far = range(count, count + number % count + 1)
            seen = [number, *clean_so_far] if number < count else clean_so_far
            mask = self._mask(places[number], torch.cat([places[each] for each in seen]))
            own_keys = torch.cat([keys[each] for each in seen], dim=2)
            own_values = torch.cat([values[each] for each in seen], dim=2)
            return AttentionMask(mask=mask).attend(queries[number], own_keys, own_values)

        numbers = range(count if self.noisy_only else 2 * count)
        if count > MOST_KEPT_STRETCHES and q.requires_grad:
            outputs = [checkpoint(of_stretch, number, use_reentrant=False) for number in numbers]
        else:
            outputs = [of_stretch(number) for number in numbers]
        return torch.cat(outputs, dim=2)

    def _mask(self, queries: Tensor, keys: Tensor) -> Tensor:
        """Return the mask [B or 1, 1, Q, K] between some columns of the doubled row."""
        length = sum(self.stretches)
        mask = sees(queries[:, None], keys, length=length, pattern=self.pattern)[None]
        if self.segments is not None:
            mask = within_segments(mask, self.segments, queries=queries, keys=keys)
        return mask[:, None]


def doubled_row_mask(
    pattern: Pattern, segments: Tensor | None, length: int, device: torch.device, *, use_flex: bool
) -> DoubledRowMask:
    """FlexAttention serves only rows without segments."""
    flex = None
    if segments is None and use_flex:
        flex = _flex_attention(device.type), _flex_masks(length, pattern, device)
    return DoubledRowMask(segments, pattern, stretches(length, pattern.noisy_length), flex=flex)


def doubled_documents(ends: Tensor, block_length: int) -> Tensor:
    """Number each token's document [B, 2L], given where both halves show a document's end.

    A noisy token knows of the clean ends before its block, and of the visible ones inside it.
    """
    noisy, clean = F.pad(ends.unflatten(1, (2, -1)).cumsum(2), (1, 0)).unbind(1)
    starts = torch.arange(ends.shape[1] // 2, device=ends.device) // block_length * block_length
    return torch.cat([clean[:, starts] + noisy[:, 1:] - noisy[:, starts], clean[:, 1:]], dim=1)
