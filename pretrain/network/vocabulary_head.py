"""The vocabulary projection, from hidden states to logits."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig
from .sublayers import widen

# Finite, so that a removed token's 0 * log 0 is 0 and not NaN.
REMOVED_LOGIT = -1e6
VOCABULARY_MULTIPLE = 64
STRIP_WIDTH = 512
FEWEST_ROWS_FOR_STRIPS = 64

T = TypeVar("T")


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
        """In the weight's type, and with the padding's columns."""
        h = h.to(self.weight.dtype)
        differentiated = torch.is_grad_enabled() and (h.requires_grad or self.weight.requires_grad)
        if h.is_cpu and h.ndim == 2 and len(h) >= FEWEST_ROWS_FOR_STRIPS and not differentiated:
            return self._in_strips(h)
        return F.linear(h, self.weight, self.bias)

    def _in_strips(self, h: Tensor) -> Tensor:
        """MKL writes a very wide result faster in strips. `benchmarks/cpu_paths.py` measures it."""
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
        has_bias = config.block_shape.kind.head_bias
        self.bias = nn.Parameter(torch.zeros(config.vocab)) if has_bias else None

    def projection(self) -> Projection:
        """In half precision, tensor cores need the rows padded."""
        extra = -len(self.weight) % VOCABULARY_MULTIPLE
        if self.weight.element_size() > 2 or not extra:
            return Projection(self.weight, self.bias)
        bias = None if self.bias is None else F.pad(self.bias, (0, extra))
        return Projection(F.pad(self.weight, (0, 0, 0, extra)), bias)

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [..., V] of hidden states [..., d], with the mask token removed."""
        raw = self.projection().raw_logits(hidden)
        return clean_logits(raw, vocab=len(self.weight), mask_id=self.mask_id)

    def forward(self, hidden: Tensor, use: Callable[["VocabularyHead", Tensor], T]) -> T:
        """Lend the weights to `use`. Under ZeRO-3 they are whole only inside this call."""
        return use(self, hidden)


def clean_logits(raw: Tensor, vocab: int, mask_id: int | None) -> Tensor:
    """In float32, without the padding's columns, and with the mask token removed."""
    logits = widen(raw[..., :vocab])
    if mask_id is None:
        return logits
    if torch.compiler.is_compiling():
        return logits.masked_fill(torch.arange(vocab, device=raw.device) == mask_id, REMOVED_LOGIT)
    logits[..., mask_id] = REMOVED_LOGIT
    return logits
