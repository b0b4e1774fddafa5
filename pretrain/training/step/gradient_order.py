"""A check that gradients arrive in one order on all ranks.

ZeRO-2 fills its buckets in that order. Ranks that differed in it would add up the gradients of
different weights, with no error.
"""

from collections.abc import Iterable
from functools import partial

from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.ranks import Ranks

# A prime, and small enough for float64 to hold the sum over the ranks exactly.
_MODULUS = 2**31 - 1


class GradientOrder:
    def __init__(self, weights: Iterable[Tensor], ranks: Ranks) -> None:
        self._ranks = ranks
        self._digest = 0
        for number, weight in enumerate(weights):
            weight.register_post_accumulate_grad_hook(partial(self._note_arrival, number))

    def _note_arrival(self, number: int, _weight: Tensor) -> None:
        self._digest = hash((self._digest, number)) % _MODULUS

    def require_alike(self) -> None:
        """All ranks call this after each step, before its weights can be saved."""
        (total,) = self._ranks.sum([self._digest])
        if total != self._ranks.world * self._digest:
            raise UserError(
                "the ranks computed their gradients in different orders, and ZeRO-2 sums those "
                "wrongly. Let the loss take the same path through the network on every rank, or "
                "pass --ds_config zero1. The checkpoints so far are sound"
            )
