"""The FLOP rules, in Python integers: a real budget overflows 64 bits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pretrain.network.config import NetworkConfig
from pretrain.network.doubled_row import keys_computed

Convention = Literal["dense", "blocks"]

NEWTON_SCHULZ_STEPS = 5


class Passes(NamedTuple):
    """How many rows, or positions, go through a network with and without a gradient."""

    with_gradient: int
    forward_only: int = 0

    @property
    def forwards(self) -> int:
        return 3 * self.with_gradient + self.forward_only


@dataclass(frozen=True)
class Accountant:
    """Prices passes over whole rows. Lookups, norms and conditioning are free."""

    network: NetworkConfig
    convention: Convention = "dense"

    @property
    def attention(self) -> int:
        """The scores and their weighted sum, for one token. Hidden keys are not counted off."""
        shape = self.network.layer_shape
        return 4 * self.network.length * shape.heads * shape.head_width

    @cached_property
    def layer(self) -> int:
        """One layer's forward pass for one token: 24 d^2 + 4 L d with the usual MLP."""
        return 2 * self.network.layer_shape.elements + self.attention

    @property
    def projection(self) -> int:
        return 2 * self.network.width * self.network.vocab

    @property
    def muon(self) -> int:
        """Orthogonalising every block's matrices once. Like any optimizer's work, it is free."""
        matrices = self.network.layer_shape.matrices
        maps = [sorted((each.inputs, width)) for each in matrices for width in each.outputs]
        a_step = sum(4 * short**2 * long + 2 * short**3 for short, long in maps)
        return self.network.layers * NEWTON_SCHULZ_STEPS * a_step

    def blocks(self, loops: int) -> int:
        return self.network.executions(loops) * self.layer

    def forward(self, loops: int) -> int:
        """One token's forward pass, with dense logits."""
        return self.blocks(loops) + self.projection

    def charged(self, rows: Passes, loops: int) -> int:
        """What the budget pays. It does not depend on how the code is optimised."""
        per_token = self.network.pattern.halves * self.blocks(loops)
        if self.convention == "dense":
            per_token += self.projection
        return rows.forwards * self.network.length * per_token

    def executed(self, rows: Passes, loops: int, projections: int) -> int:
        """What the device does, given the forward-pass count of the projected positions.

        The last block's output matrix and MLP may run at those positions alone, too.
        """
        network = self.network
        shape = network.layer_shape
        halves = network.pattern.halves
        attention, in_last_block = self._attention_executed
        a_layer = halves * 2 * shape.elements + attention
        a_token = network.executions(loops) * a_layer - (attention - in_last_block)
        after_mixing = 2 * (shape.elements - shape.matrices.qkv.elements)
        spared = after_mixing if network.prunes_last_layer else 0
        everywhere = rows.forwards * network.length * (a_token - halves * spared)
        return everywhere + projections * (self.projection + spared)

    @cached_property
    def _attention_executed(self) -> tuple[int, int]:
        """For one token of the data, in most blocks and in the last."""
        network = self.network
        if network.pattern.halves == 1:
            return self.attention, self.attention
        noisy, clean = keys_computed(network.length, network.pattern.block_length)
        has_tail = network.loop_end < network.layers
        last = noisy if has_tail and not network.shift_outputs else noisy + clean
        a_key = self.attention // network.length
        return round(a_key * (noisy + clean)), round(a_key * last)
