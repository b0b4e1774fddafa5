"""A rank's own float32 sum of a step's gradients, so that ZeRO sees one backward pass a step.

The micro-batches run on a stand-in for the network, outside DeepSpeed. Its weights are derived
from the network's once a step, and the sums flow back through that derivation at the end.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.losses.fused import add_product
from pretrain.network.layers import Linear, TransformerLayer
from pretrain.network.transformer import LoopedTransformer
from pretrain.training.step.folding import folded_weights, strip


class _SummingLinear(Linear):
    """Its weight's gradient is added to `total` by the matmul that computes it, in every loop."""

    total: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return _LinearIntoSum.apply(x.to(self.weight.dtype), self.weight, self.bias, self.total)


class _LinearIntoSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Autograd would refuse a saved tensor that another loop has added to since.
        ctx.total = total
        ctx.has_bias = bias is not None
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        by_token = d_y.flatten(0, -2)
        add_product(ctx.total, by_token.T, x.flatten(0, -2))
        d_bias = by_token.sum(0) if ctx.has_bias else None
        return d_y @ weight, None, d_bias, None


class _WithGradients(torch.autograd.Function):
    """A scalar whose gradients are the given ones. It must be the root of its backward pass."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.gradients = gradients
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        # Each is then freed as soon as it has been used.
        del ctx.gradients
        return None, *gradients


class Accumulator:
    """Call `begin`, then `add` for each loss of `stand_in`, and then `finish`.

    The `shortcuts` are folded weights, matmuls that sum, and the loss in one pass.
    """

    def __init__(self, network: LoopedTransformer, *, shortcuts: bool) -> None:
        self._network = network
        self._folds = shortcuts and network.config.can_fold
        blanks = {id(weight): nn.Parameter(weight.new_empty(0)) for weight in network.parameters()}
        self.stand_in: LoopedTransformer = copy.deepcopy(network, memo=blanks)
        self.stand_in.output.in_one_pass = shortcuts
        if self._folds:
            strip(self.stand_in)
        self._leaves = dict(self.stand_in.named_parameters())
        self._summing = self._let_matmuls_sum() if shortcuts else {}
        self._derived: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._vectors: list[str] = []
        self._vector_sums = torch.empty(0)

    def _let_matmuls_sum(self) -> dict[str, _SummingLinear]:
        summing = {}
        for path, block in self.stand_in.named_modules():
            if not isinstance(block, TransformerLayer):
                continue
            for matrix in self.stand_in.config.layer_shape.matrices:
                layer = block.get_submodule(matrix.path)
                layer.__class__ = _SummingLinear
                assert isinstance(layer, _SummingLinear)
                layer.weight.requires_grad_(False)
                summing[f"{path}.{matrix.path}.weight"] = layer
        return summing

    def begin(self) -> None:
        available: dict[str, Tensor] = dict(self._network.named_parameters())
        if self._folds:
            available |= folded_weights(self._network)
        self._derived = {name: available[name] for name in self._leaves}
        for name, leaf in self._leaves.items():
            leaf.data = self._derived[name].detach()

        # The many small vectors share one tensor, so that one addition serves them all.
        self._vectors = [name for name, leaf in self._leaves.items() if leaf.ndim == 1]
        sizes = [len(self._leaves[name]) for name in self._vectors]
        like = self.stand_in.embedding.weight
        wide = torch.promote_types(like.dtype, torch.float32)
        self._vector_sums = like.new_empty(sum(sizes), dtype=wide)
        self._sums = {
            name: torch.empty_like(leaf, dtype=wide)
            for name, leaf in self._leaves.items()
            if leaf.ndim > 1
        }
        torch._foreach_zero_([self._vector_sums, *self._sums.values()])
        self._sums |= zip(self._vectors, self._vector_sums.split(sizes), strict=True)
        for name, layer in self._summing.items():
            layer.total = self._sums[name]

    def add(self, loss: Tensor) -> None:
        loss.backward()
        gradients = {}
        for name, leaf in self._leaves.items():
            gradient = leaf.grad
            leaf.grad = None
            if leaf.ndim == 1:
                gradients[name] = torch.zeros_like(leaf) if gradient is None else gradient
            elif gradient is not None:
                self._sums[name] += gradient
        self._vector_sums += torch.cat([gradients[name] for name in self._vectors])

    def finish(self) -> Tensor:
        """A scalar whose backward pass gives the network's weights their summed gradients."""
        sums = [self._sums.pop(name) for name in self._derived]
        root = _WithGradients.apply(sums, *self._derived.values())
        self._derived = {}
        for layer in self._summing.values():
            del layer.total
        nothing = self._vector_sums.new_empty(0)
        for leaf in self._leaves.values():
            leaf.data = nothing
        return root
