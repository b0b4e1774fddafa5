"""Losses that are written on logits, and whose gradients autograd finds, a chunk at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.losses.divergences import Gradient
from pretrain.network.vocabulary_head import clean_logits


@dataclass(frozen=True)
class PlainLoss:
    """`function(logits, *arguments)` maps logits [n, V] to losses [n], for any n of N positions.

    Each of the `arguments` has a row for each of the N positions.
    """

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]

    @classmethod
    def of(cls, function: Callable[..., Tensor], *arguments: Tensor | NDArray[Any]) -> "PlainLoss":
        return cls(function, tuple(map(torch.as_tensor, arguments)))

    def require_positions(self, count: int) -> None:
        """A slice of a longer argument would silently belong to other positions."""
        for number, argument in enumerate(self.arguments, 1):
            if argument.shape[:1] != (count,):
                raise UserError(
                    f"argument {number} of the plain loss has the shape {list(argument.shape)}; "
                    f"give one row for each of the {count} scored positions"
                )

    def score(
        self, raw: Tensor, chunk: slice, *, vocab: int, mask_id: int | None, differentiate: bool
    ) -> tuple[Tensor, Gradient | None]:
        """Return a chunk's losses and their gradient, whose direction is laid out as `raw` is."""
        logits = clean_logits(raw, vocab=vocab, mask_id=mask_id)
        logits = logits.detach().requires_grad_(differentiate)
        with torch.set_grad_enabled(differentiate):
            values = self.function(logits, *(argument[chunk] for argument in self.arguments))
        if values.shape != (len(logits),):
            raise UserError(
                f"the plain loss returns the shape {list(values.shape)} for {len(logits)} "
                'positions; return one loss for each, as `reduction="none"` does'
            )
        losses = values.detach().to(logits.dtype)
        if not differentiate:
            return losses, None

        require_own_weights(values, own=[logits])
        if not values.requires_grad:
            raise UserError("the plain loss has no gradient; compute it from the logits with torch")
        (direction,) = torch.autograd.grad(values, logits, torch.ones_like(values))
        if mask_id is not None and (direction[:, mask_id].abs() > 0).any():
            raise UserError(
                "the plain loss depends on the logit of the mask, which is never predicted; "
                "sum only where logits > REMOVED_LOGIT"
            )
        return losses, Gradient(F.pad(direction.to(raw.dtype), (0, raw.shape[1] - vocab)))


def require_own_weights(loss: Tensor, own: Iterable[Tensor]) -> None:
    """Refuse a loss that reaches any other weight, which would be neither trained nor saved."""
    known = set(map(id, own))
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
        # Only a node that accumulates a leaf's gradient has a variable.
        leaf = getattr(node, "variable", None)
        if leaf is not None and id(leaf) not in known:
            raise UserError(
                f"the objective's loss reaches a weight of the shape {list(leaf.shape)} that is "
                "not the network's, so the run would neither train nor save it. Use only the "
                "network's weights, or freeze that one with requires_grad_(False)"
            )
