"""The vocabulary projection, fused with the loss and its gradient.

No batch x length x vocabulary tensor is ever built: only scored positions are projected, a chunk
at a time, and each chunk's gradient is folded into the weights' before the next one starts.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .compiling import call_compiled
from .config import NetworkConfig
from .layers import widen
from .losses import Gradient, PositionLoss, Scores

# Finite, so that a removed token's 0 * log 0 is 0 and not NaN.
REMOVED_LOGIT = -1e6
VOCABULARY_MULTIPLE = 64


class Term(NamedTuple):
    """sum_i weights[i] * loss(i), over `positions` [N] of the flattened batch."""

    positions: Tensor
    weights: Tensor
    loss: PositionLoss


class Loss(NamedTuple):
    """The weighted sum, which carries the gradient, and its parts by row [B], which do not."""

    total: Tensor
    by_row: Tensor


def chunk_lengths(device_type: str) -> tuple[int, int]:
    """The usual one, which is just enough for an efficient matmul, and the longest."""
    return (512, 640) if device_type == "cpu" else (4096, 5120)


def chunks(count: int, device: torch.device) -> list[slice]:
    """A short rest joins the last chunk."""
    size, longest = chunk_lengths(device.type)
    starts = range(0, max(count - (longest - size), min(count, 1)), size)
    return [slice(start, end) for start, end in pairwise([*starts, count])]


class VocabularyHead(nn.Module):
    def __init__(self, config: NetworkConfig, embedding: Tensor) -> None:
        super().__init__()
        self.mask_id, self.compiled = config.mask_id, False
        self.weight = (
            embedding
            if config.tie_embeddings
            else nn.Parameter(torch.zeros(config.vocab, config.width))
        )
        self.bias = nn.Parameter(torch.zeros(config.vocab)) if config.block == "dit" else None

    def projection(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias. In half precision, tensor cores need their rows padded."""
        extra = -len(self.weight) % VOCABULARY_MULTIPLE
        if self.weight.element_size() > 2 or not extra:
            return self.weight, self.bias
        bias = None if self.bias is None else F.pad(self.bias, (0, extra))
        return F.pad(self.weight, (0, 0, 0, extra)), bias

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [..., V] of hidden states [..., d], with the mask token removed."""
        raw = _project(hidden, *self.projection())
        return _cleaned(raw, len(self.weight), self.mask_id)

    def log_probabilities(self, states: Tensor) -> Tensor:
        """Without a gradient."""
        return _log_softmax(self.logits(states).detach())

    def forward(self, hidden: Tensor, terms: Sequence[Term]) -> Loss:
        """The sum of the terms over hidden states [B, L, d].

        Call this exactly once per micro-batch, even if no term has a position: ZeRO's
        collectives hang or abort when one rank leaves a module out.
        """
        differentiate = torch.is_grad_enabled() and hidden.requires_grad
        return Loss(*_FusedLoss.apply(hidden, self.weight, self.bias, self, terms, differentiate))

    def score(
        self, raw: Tensor, loss: PositionLoss, chunk: slice, differentiate: bool
    ) -> tuple[Tensor, Gradient | None]:
        own = loss.arguments(chunk)
        arguments: tuple[Any, ...] = (
            raw,
            len(self.weight),
            self.mask_id,
            differentiate,
            loss.formula,
            *own,
        )
        if not self.compiled:
            return _score(*arguments)
        # Detached, a slice is no view, whose whole tensor's size would be part of the graph.
        arguments = tuple(x.detach() if isinstance(x, Tensor) else x for x in arguments)
        varying = [x for x in arguments if isinstance(x, Tensor)]
        return call_compiled(_score, *arguments, varying=varying)


def _project(h: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    h = h.to(weight.dtype)
    differentiated = torch.is_grad_enabled() and (h.requires_grad or weight.requires_grad)
    if differentiated or not h.is_cpu or h.ndim != 2 or len(h) < 64:
        return F.linear(h, weight, bias)
    # MKL writes a very wide result much faster in strips.
    raw = h.new_empty(len(h), len(weight))
    for strip in chunks(len(weight), h.device):
        if bias is None:
            torch.mm(h, weight[strip].T, out=raw[:, strip])
        else:
            torch.addmm(bias[strip], h, weight[strip].T, out=raw[:, strip])
    return raw


def _cleaned(raw: Tensor, vocab: int, mask_id: int | None) -> Tensor:
    logits = widen(raw[..., :vocab])
    if mask_id is not None and torch.compiler.is_compiling():
        return logits.masked_fill(torch.arange(vocab, device=raw.device) == mask_id, REMOVED_LOGIT)
    if mask_id is not None:
        logits[..., mask_id] = REMOVED_LOGIT
    return logits


def _log_softmax(logits: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or logits.is_cuda:
        return logits.log_softmax(1)
    return torch.log_softmax(logits, 1, out=logits)


def _score(
    raw: Tensor,
    vocab: int,
    mask_id: int | None,
    differentiate: bool,
    formula: Callable[..., Scores],
    *arguments: Tensor | int,
) -> tuple[Tensor, Gradient | None]:
    """All that lies between a chunk's matmuls. The direction has the type and shape of `raw`."""
    if torch.compiler.is_compiling():
        # A graph would store what a formula writes over its inputs. The copies compile away.
        raw, arguments = (
            raw.clone(),
            tuple(x.clone() if isinstance(x, Tensor) else x for x in arguments),
        )
    values, gradient = formula(_log_softmax(_cleaned(raw, vocab, mask_id)), *arguments)
    if not differentiate:
        return values, None
    direction, scale = gradient()
    direction, extra = direction.to(raw.dtype), raw.shape[1] - vocab
    return values, Gradient(F.pad(direction, (0, extra)) if extra else direction, scale)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without the rows that padding added."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total += (left @ right.to(left.dtype))[: len(total)]


class _FusedLoss(torch.autograd.Function):
    """Computes the gradients during the forward pass, while each chunk's logits still exist."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        head: VocabularyHead,
        terms: Sequence[Term],
        differentiate: bool,
    ) -> tuple[Tensor, Tensor]:
        rows, length, _ = hidden.shape
        states, projection = hidden.flatten(0, 1), head.projection()
        losses = states.new_zeros(rows * length)
        if differentiate:
            d_states = torch.zeros_like(states)
            d_weight = states.new_zeros(weight.shape)
            d_bias = None if bias is None else states.new_zeros(bias.shape)
        for term in terms:
            for chunk in chunks(len(term.positions), hidden.device):
                positions, weights = term.positions[chunk], term.weights[chunk].to(states.dtype)
                h = states.index_select(0, positions)
                values, gradient = head.score(
                    _project(h, *projection), term.loss, chunk, differentiate
                )
                losses.index_add_(0, positions, weights * values)
                if gradient is None:
                    continue
                direction, scale = gradient.direction, (weights * gradient.scale)[:, None]
                if d_bias is not None:
                    d_bias += (direction.T @ scale[:, 0].to(direction.dtype))[: len(d_bias)]
                d_states.index_add_(0, positions, scale * (direction @ projection[0]))
                _add_product(d_weight, direction.T, scale * h)
                # Or the next chunk's logits would be made beside these.
                del gradient, direction
        if differentiate:
            ctx.save_for_backward(d_states.view_as(hidden), d_weight, d_bias)
        by_row = losses.view(rows, length).sum(1)
        ctx.mark_non_differentiable(by_row)
        return by_row.sum(), by_row

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved.mul_(d_total) for saved in ctx.saved_tensors)
        return *gradients, None, None, None
