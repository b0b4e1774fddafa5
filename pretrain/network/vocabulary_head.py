"""The vocabulary projection, fused with the loss and its gradient.

No batch x length x vocabulary tensor is ever built: only scored positions are projected, a chunk
at a time, and each chunk's gradient is folded into the weights' before the next one starts.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .config import NetworkConfig
from .layers import widen
from .losses import PositionLoss

# Finite, so that a removed token's 0 * log 0 is 0 and not NaN.
REMOVED_LOGIT = -1e6


class Term(NamedTuple):
    """sum_i weights[i] * loss(i), over `positions` [N] of the flattened batch."""

    positions: Tensor
    weights: Tensor
    loss: PositionLoss


class Loss(NamedTuple):
    """The weighted sum, which carries the gradient, and its parts by row [B], which do not."""

    total: Tensor
    by_row: Tensor


def chunks(count: int, device: torch.device) -> list[slice]:
    """Slices long enough for an efficient matmul, and no longer."""
    size = 512 if device.type == "cpu" else 4096
    return [slice(start, start + size) for start in range(0, count, size)]


class VocabularyHead(nn.Module):
    def __init__(self, config: NetworkConfig, embedding: Tensor) -> None:
        super().__init__()
        self.mask_id = config.mask_id
        self.weight = (
            embedding
            if config.tie_embeddings
            else nn.Parameter(torch.zeros(config.vocab, config.width))
        )
        self.bias = nn.Parameter(torch.zeros(config.vocab)) if config.block == "dit" else None

    def logits(self, hidden: Tensor) -> Tensor:
        """Float32 logits [..., V] of hidden states [..., d], with the mask token removed."""
        logits = widen(F.linear(hidden.to(self.weight.dtype), self.weight, self.bias))
        if self.mask_id is not None:
            logits[..., self.mask_id] = REMOVED_LOGIT
        return logits

    def forward(self, hidden: Tensor, terms: Sequence[Term]) -> Loss:
        """The sum of the terms over hidden states [B, L, d].

        Call this exactly once per micro-batch, even if no term has a position: ZeRO's
        collectives hang or abort when one rank leaves a module out.
        """
        differentiate = torch.is_grad_enabled() and hidden.requires_grad
        return Loss(*_FusedLoss.apply(hidden, self.weight, self.bias, self, terms, differentiate))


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
        states = hidden.flatten(0, 1)
        losses = states.new_zeros(rows * length)
        if differentiate:
            d_states = torch.zeros_like(states)
            d_weight = states.new_zeros(weight.shape)
            d_bias = None if bias is None else states.new_zeros(bias.shape)
        for term in terms:
            for chunk in chunks(len(term.positions), hidden.device):
                positions, weights = term.positions[chunk], term.weights[chunk].to(states.dtype)
                h = states[positions]
                values, gradient = term.loss(head.logits(h).log_softmax(1), chunk)
                losses.index_add_(0, positions, weights * values)
                if not differentiate:
                    continue
                direction, scale = gradient()
                scale = (weights * scale)[:, None]
                if d_bias is not None:
                    d_bias.addmv_(direction.T, scale[:, 0])
                direction = direction.to(weight.dtype)
                d_states.index_add_(0, positions, scale * (direction @ weight))
                if weight.dtype == d_weight.dtype:
                    d_weight.addmm_(direction.T, scale * h)
                else:
                    d_weight += direction.T @ (scale * h).to(weight.dtype)
        if differentiate:
            ctx.save_for_backward(d_states.view_as(hidden), d_weight, d_bias)
        by_row = losses.view(rows, length).sum(1)
        ctx.mark_non_differentiable(by_row)
        return by_row.sum(), by_row

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved.mul_(d_total) for saved in ctx.saved_tensors)
        return *gradients, None, None, None
