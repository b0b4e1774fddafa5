"""What attention takes besides its weights: rotary positions, a mask, and a key-value cache."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.network.config import LayerShape, Pattern


class Rotation(NamedTuple):
    """The cosine and the sine [B or 1, L, 1, head_width / 2] of each position's angles."""

    cos: Tensor
    sin: Tensor


def frequencies(count: int, like: Tensor, base: float = 10000.0) -> Tensor:
    return base ** (-torch.arange(count, device=like.device, dtype=like.dtype) / count)


def rotary_rates(shape: LayerShape, like: Tensor) -> Tensor:
    """Return the angle by which each pair of channels turns from one position to the next.

    A scaling slows down the pairs that made few turns in the original length.
    """
    rates = frequencies(shape.head_width // 2, like, base=shape.rope_base)
    if shape.rope_scaling is None:
        return rates
    factor, few_turns, many_turns, original_length = shape.rope_scaling[:4]
    if "yarn" in shape.rope_scaling:
        fast, slow = (
            len(rates) * math.log(original_length / (math.tau * turns), shape.rope_base)
            for turns in (many_turns, few_turns)
        )
        first = max(math.floor(fast), 0)
        last = min(math.ceil(slow), shape.head_width - 1)
        pairs = torch.arange(len(rates), device=like.device, dtype=like.dtype)
        kept = 1 - (pairs - first) / (last - first or 1e-3)
    else:
        kept = (rates * original_length / math.tau - few_turns) / (many_turns - few_turns)
    return torch.lerp(rates / factor, rates, kept.clamp(0, 1))


def rotation(positions: Tensor, shape: LayerShape, like: Tensor) -> Rotation:
    """Return the rotation of positions [B or 1, L]."""
    phases = positions.to(like.dtype)[..., None, None] * rotary_rates(shape, like)
    return Rotation(cos=phases.cos(), sin=phases.sin())


def apply_rotary(x: Tensor, rotary: Rotation) -> Tensor:
    """Rotate queries or keys [B, L, H, D]. Channel k pairs with channel k + D / 2."""
    cos, sin = rotary
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


class AttentionMask(NamedTuple):
    """Who sees whom, in the kernels' cheapest form. `mask` is [B, 1, Q or 1, K]."""

    mask: Tensor | None = None
    is_causal: bool = False

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend over heads [B, H, L, D]. Query heads may share a head of keys and values."""
        is_grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask=self.mask, is_causal=self.is_causal, enable_gqa=is_grouped
        )


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Turn off cuDNN's kernel, which spends about 40 ms on a plan for every new shape.

    Sampling and scoring have many shapes, and cached decoding a new one for every token.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def attention_mask_for(
    pattern: Pattern,
    new: Tensor,
    keys: int,
    *,
    segments: Tensor | None = None,
    position_ids: Tensor | None = None,
) -> AttentionMask:
    """Return the mask for the tokens `new` [B, Q, ...], which are the last Q of the `keys`.

    A token sees only its own segment [B, K], and segment 0 is padding.
    """
    rows, queries = new.shape[:2]
    has_one_text = segments is None or segments.dtype == torch.bool
    if has_one_text and pattern.kind == "full":
        # Detached, it is no view, whose whole tensor's size would be part of a compiled graph.
        return AttentionMask(None if segments is None else segments[:, None, None, :].detach())
    # Where positions start at the row's start, any padding lies on the right, where none looks.
    starts_at_zero = has_one_text and position_ids is None
    if starts_at_zero and pattern.is_causal and queries in (1, keys):
        return AttentionMask(is_causal=queries > 1)

    is_one_block = (keys - queries) // pattern.block_length == (keys - 1) // pattern.block_length
    if segments is None and starts_at_zero and is_one_block:
        return AttentionMask()

    columns = torch.arange(keys, device=new.device)
    positions = columns[None] if position_ids is None else position_ids
    mask = pattern.sees(query=positions[:, -queries:, None], key=positions[:, None, :])
    if segments is not None:
        mask = within_segments(mask, segments, queries=columns[-queries:], keys=columns)
    return AttentionMask(mask[:, None].expand(rows, -1, -1, -1))


def within_segments(mask: Tensor, segments: Tensor, *, queries: Tensor, keys: Tensor) -> Tensor:
    """Restrict a mask [B or 1, Q, K], between these columns of a row, to each token's segment."""
    theirs = segments[:, None, keys]
    mask = mask & (segments[:, queries, None] == theirs) & (theirs != 0)
    # Padding sees itself, so it is never NaN.
    return mask | (queries[:, None] == keys)


class Cache(Protocol):
    def advance(self, positions: int) -> int:
        """Begin a network call on `positions` new positions; returns the first one's index."""

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Store the next execution's k and v [B, H, new, D]; returns all of them so far."""


class KeyValueCache:
    """The cache has an entry for each layer *execution*, since each loop has keys of its own."""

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
            keys, values = (x.new_empty(*x.shape[:2], self._capacity, x.shape[3]) for x in (k, v))
            self._entries.append((keys, values))
        keys, values = self._entries[self._execution]
        self._execution += 1
        keys[:, :, self._start : self.length] = k
        values[:, :, self._start : self.length] = v
        return keys[:, :, : self.length], values[:, :, : self.length]


class RaggedCache:
    """Each row's new keys go to its own place in `starts` [B], over whatever lay there.

    A call needs its own positions and mask, since a row may have stale keys after its own.
    """

    starts: Tensor

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: list[tuple[Tensor, Tensor]] = []

    def advance(self, positions: int) -> int:
        self._execution = 0
        self._columns = self.starts[:, None] + torch.arange(positions, device=self.starts.device)
        self._end = int(self.starts.max()) + positions
        return 0

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._execution == len(self._entries):
            keys, values = (x.new_zeros(*x.shape[:2], self._capacity, x.shape[3]) for x in (k, v))
            self._entries.append((keys, values))
        keys, values = self._entries[self._execution]
        self._execution += 1
        for stored, new in ((keys, k), (values, v)):
            stored.scatter_(2, self._columns[:, None, :, None].expand_as(new), new)
        return keys[:, :, : self._end], values[:, :, : self._end]
