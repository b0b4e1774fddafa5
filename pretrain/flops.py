"""The FLOP rules, in Python integers: a real budget overflows 64 bits."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from pretrain.network.config import NetworkConfig, Place
from pretrain.network.doubled_row import keys_computed

# "blocks" is the stored name for counting the layers alone, without the vocabulary projection.
Convention = Literal["dense", "blocks"]

NEWTON_SCHULZ_STEPS = 5


class Passes(NamedTuple):
    """How many rows, or positions, go through a network with and without a gradient.

    A pass for `states_only` has no gradient, and ends before the vocabulary projection. Of
    the rows with a gradient, the `doubled` ones have a second half in a network that drafts.
    """

    with_gradient: int
    forward_only: int = 0
    states_only: int = 0
    doubled: int = 0

    @property
    def forwards(self) -> int:
        return 3 * (self.with_gradient + self.doubled) + self.forward_only + self.states_only


@dataclass(frozen=True)
class Accountant:
    """The accountant prices passes over whole rows. Lookups, norms and conditioning are free."""

    network: NetworkConfig
    convention: Convention = "dense"

    @property
    def attention(self) -> int:
        """The cost of one token's scores and their weighted sum, with no discount for a mask."""
        return self.network.length * self.network.layer_shape.flops_a_key

    @cached_property
    def layer(self) -> int:
        """One layer's forward pass for one token: 24 d^2 + 4 L d with the usual MLP."""
        return self.network.layer_shape.flops + self.attention

    @property
    def projection(self) -> int:
        return 2 * self.network.width * self.network.vocab

    @property
    def muon(self) -> int:
        """The cost of orthogonalising every layer's matrices once. The budget leaves it out."""
        matrices = self.network.layer_shape.stored_matrices.values()
        maps = [sorted((each.inputs, width)) for each in matrices for width in each.outputs]
        a_step = sum(4 * short**2 * long + 2 * short**3 for short, long in maps)
        return self.network.layers * NEWTON_SCHULZ_STEPS * a_step

    def layers(self, loops: int) -> int:
        return self.network.executions(loops) * self.layer + self._around_layers(loops)

    def _around_layers(self, loops: int) -> int:
        return self._foreign("input") + loops * self._foreign("loop")

    def _foreign(self, place: Place) -> int:
        module = self.network.module(place)
        return 0 if module is None else module.flops

    def forward(self, loops: int) -> int:
        """Count one token's forward pass, with dense logits."""
        return self.layers(loops) + self.projection + self._foreign("head")

    def charged(self, rows: Passes, loops: int) -> int:
        """Count what the budget pays. That does not depend on how the code is optimised."""
        in_layers = self.network.pattern.halves * self.layers(loops)
        in_heads = self._foreign("head") + (self.projection if self.convention == "dense" else 0)
        with_heads = rows.forwards - rows.states_only
        return self.network.length * (rows.forwards * in_layers + with_heads * in_heads)

    def executed(self, rows: Passes, loops: int, projections: int) -> int:
        """Count what the device does, given the forward-pass count of the projected positions.

        The last layer's output matrix and MLP may run at those positions alone, too.
        """
        network = self.network
        shape = network.layer_shape
        halves = network.pattern.halves
        attention, in_last_layer = self._attention_executed
        a_layer = halves * shape.flops + attention
        a_token = network.executions(loops) * a_layer - (attention - in_last_layer)
        a_token += halves * self._around_layers(loops)
        after_mixing = shape.flops - 2 * shape.matrices.qkv.elements
        spared = after_mixing if network.prunes_last_layer else 0
        everywhere = rows.forwards * network.length * (a_token - halves * spared)
        if rows.doubled:
            difference = round(shape.flops_a_key * sum(self._keys_computed)) - 2 * attention
            everywhere += 3 * rows.doubled * network.length * network.executions(loops) * difference
        return everywhere + projections * (self.projection + self._foreign("head") + spared)

    @cached_property
    def _keys_computed(self) -> tuple[float, float]:
        return keys_computed(self.network.length, self.network.pattern.noisy_length)

    @cached_property
    def _attention_executed(self) -> tuple[int, int]:
        """The attention's cost for one token of the data, in most layers and in the last."""
        network = self.network
        if network.pattern.halves == 1:
            return self.attention, self.attention
        noisy, clean = self._keys_computed
        has_tail = network.loop_end < network.layers
        last = noisy if has_tail and network.skips_last_clean_half else noisy + clean
        a_key = self.attention // network.length
        return round(a_key * (noisy + clean)), round(a_key * last)
