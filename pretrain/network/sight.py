"""Who sees whom: the model's fixed pattern, and where a batch's tokens lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Pattern:
    """Under "blocks", a token sees its own block of `block_length` and all those before it."""

    kind: Literal["full", "causal", "blocks"] = "full"
    block_length: int = 1

    def __post_init__(self) -> None:
        if self.block_length < 1 or (self.block_length > 1 and self.kind != "blocks"):
            raise ValueError("block_length must be at least 1, and is for the kind blocks")

    @property
    def is_causal(self) -> bool:
        return self.kind == "causal"

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """For positions that broadcast."""
        is_not_later = key // self.block_length <= query // self.block_length
        return is_not_later | (self.kind == "full")

    @property
    def halves(self) -> int:
        """Of a training row. Blocks are trained on the noisy row and the clean one together."""
        return 2 if self.kind == "blocks" else 1


FULL = Pattern("full")
CAUSAL = Pattern("causal")


class Placement(NamedTuple):
    """Of a row's K tokens so far, cached ones included. It changes no FLOP count.

    `positions` [B, K] are 0, 1, 2... unless given. A token sees only its own segment, and
    segment 0 is padding. So `segments` [B, K] may simply be true where a row has its one text.
    """

    positions: Tensor | None = None
    segments: Tensor | None = None

    def numbered(self, keys: int, device: torch.device) -> Tensor:
        """The positions [B or 1, K]."""
        return torch.arange(keys, device=device)[None] if self.positions is None else self.positions

    def doubled(self, length: int, device: torch.device) -> "Placement":
        """For a noisy row and its clean one, which lie alike."""
        segments = None if self.segments is None else self.segments.repeat(1, 2)
        return Placement(self.numbered(length, device).repeat(1, 2), segments)

    def divided(self, documents: Tensor) -> "Placement":
        """With each segment cut where the numbers of the `documents` [B, K] change."""
        segments = 1 if self.segments is None else self.segments.long()
        apart = segments * (1 + documents.shape[1]) + documents
        return self._replace(segments=apart * (segments != 0))


class Sight(NamedTuple):
    """In the cheapest form that attention's kernels take. `mask` is [B, 1, Q or 1, K]."""

    mask: Tensor | None = None
    is_causal: bool = False

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Over heads [B, H, L, D]. Several query heads may share one head of keys and values."""
        is_grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask=self.mask, is_causal=self.is_causal, enable_gqa=is_grouped
        )


@contextmanager
def attention_for_any_shape() -> Iterator[None]:
    """Without cuDNN's kernel, which spends about 40 ms on a plan for every new shape.

    Sampling and scoring have many shapes, and cached decoding a new one for every token.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def sight_of(pattern: Pattern, placement: Placement, new: Tensor, keys: int) -> Sight:
    """For the tokens `new` [B, Q, ...], which are the last Q of the `keys`."""
    rows, queries = new.shape[:2]
    segments = placement.segments
    has_one_text = segments is None or segments.dtype == torch.bool
    if has_one_text and pattern.kind == "full":
        # Detached, it is no view, whose whole tensor's size would be part of a compiled graph.
        return Sight(mask=None if segments is None else segments[:, None, None, :].detach())
    # Where positions start at the row's start, any padding lies on the right, out of sight.
    starts_at_zero = has_one_text and placement.positions is None
    if starts_at_zero and pattern.is_causal and queries in (1, keys):
        return Sight(is_causal=queries > 1)

    is_one_block = (keys - queries) // pattern.block_length == (keys - 1) // pattern.block_length
    if segments is None and starts_at_zero and is_one_block:
        return Sight()

    positions = placement.numbered(keys, new.device)
    mask = pattern.sees(query=positions[:, -queries:, None], key=positions[:, None, :])
    if segments is not None:
        theirs = segments[:, None, :]
        mask = mask & (segments[:, -queries:, None] == theirs) & (theirs != 0)
        # Padding sees itself, so it is never NaN.
        columns = torch.arange(keys, device=new.device)
        mask = mask | (columns[-queries:, None] == columns)
    return Sight(mask=mask[:, None].expand(rows, -1, -1, -1))
