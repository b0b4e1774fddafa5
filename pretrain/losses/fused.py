"""The vocabulary projection, fused with a loss and its gradient.

No batch x length x vocabulary tensor is ever built: only scored positions are projected, a chunk
at a time, and each chunk's gradient is folded into the weights' before the next one starts.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.losses.divergences import CrossEntropy, Gradient, PositionLoss, Scores
from pretrain.losses.plain import PlainLoss
from pretrain.network.layers import call_compiled
from pretrain.network.vocabulary_head import VocabularyHead, chunks, clean_logits

# The one-pass loss's 100 nats. Each part leaves room in float32 for the matmuls that follow.
_OFFSET = 40.0
_LARGEST_EXPONENT = 60.0
logger = logging.getLogger(__name__)


class Term(NamedTuple):
    """sum_i weights[i] * loss(i), over `positions` [N] of the flattened batch."""

    positions: Tensor
    weights: Tensor
    loss: PositionLoss | PlainLoss


class Loss(NamedTuple):
    """The weighted sum, which carries the gradient, and its parts by row [B], which do not."""

    total: Tensor
    by_row: Tensor


def fused_loss(head: VocabularyHead, hidden: Tensor, terms: Sequence[Term]) -> Loss:
    """Sum the terms over hidden states [B, L, d].

    Call this exactly once per micro-batch, even if no term has a position: ZeRO's collectives
    hang or abort when one rank leaves a module out.
    """
    return head(hidden, partial(_sum_terms, terms=terms))


def log_probabilities(head: VocabularyHead, states: Tensor) -> Tensor:
    """Return log f [N, V] for hidden states [N, d], without a gradient."""
    return head.logits(states).detach().log_softmax(1)


@dataclass(frozen=True)
class _Request:
    """All that the autograd function needs besides its differentiable inputs."""

    head: VocabularyHead
    terms: Sequence[Term]
    differentiate: bool


def _sum_terms(head: VocabularyHead, hidden: Tensor, terms: Sequence[Term]) -> Loss:
    request = _Request(head, terms, differentiate=torch.is_grad_enabled() and hidden.requires_grad)
    total, by_row = _FusedLoss.apply(hidden, head.weight, head.bias, request)
    return Loss(total, by_row)


class _FusedLoss(torch.autograd.Function):
    """The gradients are computed during the forward pass, while each chunk's logits still exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, request: _Request
    ) -> tuple[Tensor, Tensor]:
        rows, length, _ = hidden.shape
        states = hidden.flatten(0, 1)
        projection = request.head.projection()
        losses = states.new_zeros(rows * length)
        if request.differentiate:
            d_states = torch.zeros_like(states)
            d_weight = states.new_zeros(projection.weight.shape)
            d_bias = None if bias is None else states.new_zeros(bias.shape)
        for term in request.terms:
            for chunk in chunks(len(term.positions), request.head):
                positions = term.positions[chunk]
                weights = term.weights[chunk].to(states.dtype)
                h = states.index_select(0, positions)
                values, gradient = _score(request, projection.raw_logits(h), term.loss, chunk)
                losses.index_add_(0, positions, weights * values)
                if gradient is None:
                    continue
                direction = gradient.direction
                scale = (weights * gradient.scale)[:, None]
                if d_bias is not None:
                    d_bias += (direction.T @ scale[:, 0].to(direction.dtype))[: len(d_bias)]
                d_states.index_add_(0, positions, scale * (direction @ projection.weight))
                add_product(d_weight, direction.T, (scale * h).to(direction.dtype))
                # Or the next chunk's logits would be made beside these.
                del gradient, direction
        if request.differentiate:
            ctx.save_for_backward(d_states.view_as(hidden), d_weight[: len(weight)], d_bias)
        by_row = losses.view(rows, length).sum(1)
        ctx.mark_non_differentiable(by_row)
        return by_row.sum(), by_row

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved.mul_(d_total) for saved in ctx.saved_tensors)
        return *gradients, None


class _Constants(NamedTuple):
    """What is the same for all chunks of a term, and so part of a compiled graph."""

    formula: Callable[..., Scores]
    vocab: int
    mask_id: int | None
    differentiate: bool


def _score(
    request: _Request, raw: Tensor, loss: PositionLoss | PlainLoss, chunk: slice
) -> tuple[Tensor, Gradient | None]:
    head = request.head
    if isinstance(loss, PlainLoss):
        # Another package's function need not be one that torch can compile.
        return loss.score(
            raw,
            chunk,
            vocab=len(head.weight),
            mask_id=head.mask_id,
            differentiate=request.differentiate,
        )
    constants = _Constants(
        formula=loss.formula,
        vocab=len(head.weight),
        mask_id=head.mask_id,
        differentiate=request.differentiate,
    )
    arguments = loss.arguments(chunk)
    if not head.compiled:
        return _between_matmuls(constants, raw, *arguments)
    # Detached, a slice is no view, whose whole tensor's size would be part of the graph.
    detached = [x.detach() if isinstance(x, Tensor) else x for x in (raw, *arguments)]
    varying = [x for x in detached if isinstance(x, Tensor)]
    if head.in_one_pass and request.differentiate and loss.formula is CrossEntropy.formula:
        return call_compiled(
            cross_entropy_in_one_pass, *detached, constants.vocab, head.mask_id, varying=varying
        )
    return call_compiled(_between_matmuls, constants, *detached, varying=varying)


def _between_matmuls(
    constants: _Constants, raw: Tensor, *arguments: Tensor | int
) -> tuple[Tensor, Gradient | None]:
    """Return a chunk's losses and their gradient, whose direction is laid out as `raw` is."""
    if torch.compiler.is_compiling():
        # A graph would store what a formula writes over its inputs. The copies compile away.
        raw = raw.clone()
        arguments = tuple(x.clone() if isinstance(x, Tensor) else x for x in arguments)
    logits = clean_logits(raw, vocab=constants.vocab, mask_id=constants.mask_id)
    values, gradient = constants.formula(logits.log_softmax(1), *arguments)
    if not constants.differentiate:
        return values, None
    direction, scale = gradient()
    direction = direction.to(raw.dtype)
    padding = raw.shape[1] - constants.vocab
    if padding:
        direction = F.pad(direction, (0, padding))
    return values, Gradient(direction, scale)


def cross_entropy_in_one_pass(
    raw: Tensor, tokens: Tensor, vocab: int, mask_id: int | None
) -> tuple[Tensor, Gradient]:
    """Return the cross-entropy and its gradient in one compiled pass over the raw logits z.

    A softmax reads them twice, because it first needs the largest. The true token's own logit z_y
    is known beforehand, and serves as well:

        e_j  = exp(z_j - z_y - OFFSET)
        loss = OFFSET + log sum_j e_j
        d loss / d z = (e - onehot(y) sum_j e_j) / sum_j e_j

    e needs the range of float32 or bf16. A token that is over 100 nats above the true one counts in
    the gradient as if it were just that far above, and the loss is then right to within log V.
    """
    columns = torch.arange(raw.shape[1], device=raw.device)
    is_rival = (columns < vocab) & (columns != tokens)
    if mask_id is not None:
        is_rival &= columns != mask_id
    leads = torch.where(is_rival, raw.float() - raw.gather(1, tokens).float(), -math.inf)
    e = (leads - _OFFSET).clamp(max=_LARGEST_EXPONENT).exp()
    rivals = e.sum(1)
    total = rivals + math.exp(-_OFFSET)
    values = torch.maximum((total.double().log() + _OFFSET).float(), leads.amax(1))
    direction = e.to(raw.dtype).scatter_(1, tokens, -rivals[:, None].to(raw.dtype))
    return values, Gradient(direction, scale=1 / total)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add left @ right to a float32 total, without a tensor in between."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _widens_in_the_matmul(total.device, left.dtype):
        _add_widened(total, left, right)
    else:
        total += left @ right


# As an operator of its own, it stays in place in a compiled graph. `torch.library.custom_op`
# would add tens of microseconds to each of a step's thousands of calls.
torch.library.define("dlm::add_product", "(Tensor(a!) total, Tensor left, Tensor right) -> ()")
torch.library.impl("dlm::add_product", "default", _add_product)
torch.library.register_fake("dlm::add_product", lambda total, left, right: None)
add_product = torch.ops.dlm.add_product.default


def _add_widened(total: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


@cache
def _widens_in_the_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Try adding half-precision factors to a float32 sum. Only some GPUs can do that.

    The trial's numbers are small integers, so its right result is exact.
    """
    numbers = (torch.arange(64 * 64, device=device) % 7 - 3.0).view(64, 64)
    total = numbers.clone()
    try:
        _add_widened(total, numbers.to(dtype).T, numbers.to(dtype))
    except (RuntimeError, TypeError):
        return False
    is_right = torch.equal(total, numbers + numbers.T @ numbers)
    if not is_right:
        logger.warning("matmuls with a float32 result are wrong here, so they are not used")
    return is_right
