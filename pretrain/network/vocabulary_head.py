"""The projection from hidden states to logits. It takes positions in chunks, to keep them small."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.network.config import NetworkConfig
from pretrain.network.layers import upcast

# Finite, so that a removed token's 0 * log 0 is 0 and not NaN.
REMOVED_LOGIT = -1e6
VOCABULARY_MULTIPLE = 64
STRIP_WIDTH = 512
FEWEST_ROWS_FOR_STRIPS = 64

T = TypeVar("T")
# A rest of up to this share of a chunk joins the last one.
_LONGEST_REST = 1 / 4


class Head(Protocol):
    """What sampling needs of a vocabulary head."""

    weight: Tensor
    mask_id: int | None

    def logits(self, hidden: Tensor) -> Tensor: ...


class Projection(NamedTuple):
    """A head's weight and bias as its matmul takes them, which may be with rows of padding."""

    weight: Tensor
    bias: Tensor | None

    def raw_logits(self, h: Tensor) -> Tensor:
        """Return the logits in the weight's type, and with the padding's columns."""
        h = h.to(self.weight.dtype)
        differentiated = torch.is_grad_enabled() and (h.requires_grad or self.weight.requires_grad)
        if h.is_cpu and h.ndim == 2 and len(h) >= FEWEST_ROWS_FOR_STRIPS and not differentiated:
            return self._in_strips(h)
        return F.linear(h, self.weight, self.bias)

    def _in_strips(self, h: Tensor) -> Tensor:
        """MKL writes a very wide result faster in strips."""
        raw = h.new_empty(len(h), len(self.weight))
        for start in range(0, len(self.weight), STRIP_WIDTH):
            strip = slice(start, start + STRIP_WIDTH)
            if self.bias is None:
                torch.mm(h, self.weight[strip].T, out=raw[:, strip])
            else:
                torch.addmm(self.bias[strip], h, self.weight[strip].T, out=raw[:, strip])
        return raw


class VocabularyHead(nn.Module):
    def __init__(self, config: NetworkConfig, embedding: Tensor) -> None:
        super().__init__()
        self.mask_id = config.mask_id
        # Whether a loss that is applied to this head should compile itself.
        self.compiled = False
        # Whether a compiled cross-entropy should also read the logits only once.
        self.in_one_pass = False
        if config.tie_embeddings:
            self.weight = embedding
        else:
            self.weight = nn.Parameter(torch.zeros(config.vocab, config.width))
        has_bias = config.layer_shape.kind.head_bias
        self.bias = nn.Parameter(torch.zeros(config.vocab)) if has_bias else None

    def projection(self) -> Projection:
        """In half precision, tensor cores need the rows padded."""
        extra = -len(self.weight) % VOCABULARY_MULTIPLE
        if self.weight.element_size() > 2 or not extra:
            return Projection(self.weight, self.bias)
        bias = None if self.bias is None else F.pad(self.bias, (0, extra))
        return Projection(F.pad(self.weight, (0, 0, 0, extra)), bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits [..., V] of hidden states [..., d], with the mask token removed."""
        raw = self.projection().raw_logits(hidden)
        return clean_logits(raw, vocab=len(self.weight), mask_id=self.mask_id)

    def forward(self, hidden: Tensor, use: Callable[["VocabularyHead", Tensor], T]) -> T:
        """Lend the weights to `use`. Under ZeRO-3 they are whole only inside this call."""
        return use(self, hidden)


def clean_logits(raw: Tensor, vocab: int, mask_id: int | None) -> Tensor:
    """Return float32 logits without the padding's columns, and with the mask token removed."""
    logits = upcast(raw[..., :vocab])
    if mask_id is None:
        return logits
    if torch.compiler.is_compiling():
        return logits.masked_fill(torch.arange(vocab, device=raw.device) == mask_id, REMOVED_LOGIT)
    logits[..., mask_id] = REMOVED_LOGIT
    return logits


class _Limits(NamedTuple):
    """`positions` are just enough for an efficient matmul. `size` is in bytes."""

    positions: int
    size: int


_ON_CPU = _Limits(positions=512, size=2**27)
_ON_GPU = _Limits(positions=4096, size=2**30)


def chunk_length(device_type: str, bytes_a_position: int) -> int:
    limits = _ON_CPU if device_type == "cpu" else _ON_GPU
    return max(1, min(limits.positions, limits.size // bytes_a_position))


def longest_chunk(device_type: str, vocab: int) -> int:
    """Return the most positions whose float32 logits exist at once."""
    return int((1 + _LONGEST_REST) * chunk_length(device_type, bytes_a_position=4 * vocab))


def chunks(count: int, head: Head, dtype: torch.dtype = torch.float32) -> list[slice]:
    """Return slices that cover range(count), for the head's logits in `dtype`."""
    if count == 0:
        return []
    vocab = len(head.weight)
    usual = chunk_length(head.weight.device.type, bytes_a_position=dtype.itemsize * vocab)
    starts = range(0, max(count - int(_LONGEST_REST * usual), 1), usual)
    return [slice(start, end) for start, end in pairwise([*starts, count])]
