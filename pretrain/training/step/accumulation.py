"""A rank's own float32 sum of a step's gradients, so that ZeRO sees one backward pass a step.

The micro-batches run on a working copy of the network, outside DeepSpeed. Its weights are derived
from the network's once a step, and the sums flow back through that derivation at the end.

Folding makes the norms' gains, and adaLN where it is the same for every token, part of a matrix:

    W (gain * x + shift) + b = (W * gain) x + (W shift + b)
    gate * (W x + b)         = (gate * W) x + gate * b

Dropout commutes with the gate. A folded layer is a plain pre-norm layer whose norms have no
weights, so no gain, shift or gate needs its gradient summed over the tokens.
"""

import copy
from collections import Counter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.losses.fused import add_product
from pretrain.network.layers import (
    Attention,
    FeedForward,
    Linear,
    NoiseEmbedding,
    Norm,
    Stack,
    TransformerLayer,
    call_compiled,
    upcast,
)
from pretrain.network.loop import Loop
from pretrain.network.transformer import AbsolutePositions, LoopedTransformer
from pretrain.network.vocabulary_head import VocabularyHead

Weights = dict[str, Tensor]

# The shortcuts state the algebra of these modules a second time. So each must have exactly this
# type, and hold nothing but these members.
_REWRITTEN: dict[type, dict[str, type]] = {
    TransformerLayer: {
        "attention_norm": Norm,
        "attention": Attention,
        "mlp_norm": Norm,
        "mlp": FeedForward,
        "dropout": nn.Dropout,
        "modulation": Linear,
    },
    Attention: {"qkv": Linear, "out": Linear, "query_gain": nn.Parameter, "key_gain": nn.Parameter},
    FeedForward: {"up": Linear, "down": Linear},
    NoiseEmbedding: {"first": Linear, "second": Linear},
    Linear: {"weight": nn.Parameter, "bias": nn.Parameter},
    Norm: {"weight": nn.Parameter, "bias": nn.Parameter},
    nn.Dropout: {},
}
_UNTOUCHED = (
    LoopedTransformer,
    Loop,
    Stack,
    AbsolutePositions,
    VocabularyHead,
    nn.Embedding,
    nn.Identity,
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def foreign_part(network: LoopedTransformer) -> str | None:
    """Describe a part that is not exactly our own, which the shortcuts could drop in silence."""
    uses = Counter(id(weight) for _, weight in network.named_parameters(remove_duplicate=False))
    for path, module in network.named_modules():
        kind = type(module)
        subject = path or "the network"
        if kind not in _REWRITTEN and kind not in _UNTOUCHED:
            return f"{subject} is a {kind.__name__}"
        if any(vars(module)[own] or vars(nn.modules.module)[f"_global{own}"] for own in _HOOKS):
            return f"{subject} has a hook"
        if any(callable(getattr(kind, name, None)) for name in vars(module)):
            return f"{subject} has a method of its own"
        if kind in _UNTOUCHED:
            continue
        for name, member in (module._modules | module._parameters | module._buffers).items():
            if member is not None and type(member) is not _REWRITTEN[kind].get(name):
                return f"{path}.{name} is a {type(member).__name__}"
            if uses[id(member)] > 1:
                return f"{path}.{name} is shared"
    return None


class _SummingLinear(nn.Module):
    """Its weight's gradient is added to `total` by the matmul that computes it, in every loop."""

    total: Tensor

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        assert type(layer) is Linear
        self.weight = layer.weight.requires_grad_(False)
        self.bias = layer.bias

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
    """Call `begin`, then `add` for each loss of `working_copy`, and then `finish`.

    The `shortcuts` are folded weights, matmuls that sum, and the loss in one pass. A network with
    a `foreign_part` gets none of them.
    """

    def __init__(self, network: LoopedTransformer, *, shortcuts: bool) -> None:
        self._network = network
        shortcuts = shortcuts and foreign_part(network) is None
        self._folds = shortcuts and network.config.can_fold
        blanks = {id(weight): nn.Parameter(weight.new_empty(0)) for weight in network.parameters()}
        self.working_copy: LoopedTransformer = copy.deepcopy(network, memo=blanks)
        self.working_copy.output.in_one_pass = shortcuts
        if self._folds:
            _strip(self.working_copy)
        self._leaves = dict(self.working_copy.named_parameters())
        self._summing = self._let_matmuls_sum() if shortcuts else {}
        self._derived: dict[str, Tensor] = {}
        self._sums: dict[str, Tensor] = {}
        self._vectors: list[str] = []
        self._vector_sums = torch.empty(0)

    def _let_matmuls_sum(self) -> dict[str, _SummingLinear]:
        summing = {}
        for path, block in self.working_copy.named_modules():
            if not isinstance(block, TransformerLayer):
                continue
            for matrix in self.working_copy.config.layer_shape.matrices:
                layer = _SummingLinear(block.get_submodule(matrix.path))
                block.set_submodule(matrix.path, layer)
                summing[f"{path}.{matrix.path}.weight"] = layer
        return summing

    def begin(self) -> None:
        available: dict[str, Tensor] = dict(self._network.named_parameters())
        if self._folds:
            available |= _folded_weights(self._network)
        self._derived = {name: available[name] for name in self._leaves}
        for name, leaf in self._leaves.items():
            leaf.data = self._derived[name].detach()

        # The many small vectors share one tensor, so that one addition serves them all.
        self._vectors = [name for name, leaf in self._leaves.items() if leaf.ndim == 1]
        sizes = [len(self._leaves[name]) for name in self._vectors]
        like = self.working_copy.embedding.weight
        wide = torch.promote_types(like.dtype, torch.float32)
        self._vector_sums = like.new_empty(sum(sizes), dtype=wide)
        self._sums = {
            name: torch.empty_like(leaf, dtype=wide)
            for name, leaf in self._leaves.items()
            if leaf.ndim != 1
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
        """Return a scalar whose backward pass gives the network's weights their gradients."""
        sums = [self._sums.pop(name) for name in self._derived]
        root = _WithGradients.apply(sums, *self._derived.values())
        self._derived = {}
        for layer in self._summing.values():
            del layer.total
        nothing = self._vector_sums.new_empty(0)
        for leaf in self._leaves.values():
            leaf.data = nothing
        return root


def _folded_weights(network: LoopedTransformer) -> Weights:
    """Derive them differentiably, under the names that they have after `_strip`."""
    assert network.config.can_fold
    weights: Weights = {}
    g = None
    if network.final_modulation is not None:
        assert network.noise_embedding is not None
        g = network.noise_embedding(upcast(network.embedding.weight.new_zeros(1))).flatten()
        shift, scale = upcast(network.final_modulation(g)).chunk(2)
        gain = _gain(network.final_norm) * (1 + scale)
        weights["final_norm.weight"] = gain.to(g.dtype)
        weights["final_norm.bias"] = shift.to(g.dtype)
    for path, block in network.named_modules():
        if isinstance(block, TransformerLayer):
            own = call_compiled(_fold, block, g, varying=()) if block.compiled else _fold(block, g)
            weights |= {f"{path}.{name}": weight for name, weight in own.items()}
    return weights


def _strip(network: LoopedTransformer) -> None:
    """Give the network the parts that folded weights fill, and take out those that they replace."""

    def blank() -> nn.Parameter:
        return nn.Parameter(network.embedding.weight.new_empty(0))

    if network.final_modulation is not None:
        network.final_modulation = None
        network.noise_embedding = None
        network.final_norm.bias = blank()
    for block in network.modules():
        if not isinstance(block, TransformerLayer):
            continue
        assert isinstance(block.attention, Attention)
        assert isinstance(block.mlp, FeedForward)
        pairs = ((block.attention_norm, block.attention.qkv), (block.mlp_norm, block.mlp.up))
        for norm, layer in pairs:
            if block.modulation is not None or norm.bias is not None:
                layer.bias = blank()
            norm.weight = None
            norm.bias = None
        block.modulation = None


def _fold(block: TransformerLayer, g: Tensor | None) -> Weights:
    attention = block.attention
    mlp = block.mlp
    assert isinstance(attention, Attention)
    assert isinstance(mlp, FeedForward)
    if block.modulation is None:
        return {
            **_after_norm("attention.qkv", attention.qkv, block.attention_norm),
            **_after_norm("mlp.up", mlp.up, block.mlp_norm),
        }
    shift1, scale1, gate1, shift2, scale2, gate2 = upcast(block.modulation(g)).chunk(6)
    return {
        **_after_norm("attention.qkv", attention.qkv, block.attention_norm, (shift1, scale1)),
        **_gated("attention.out", attention.out, gate1),
        **_after_norm("mlp.up", mlp.up, block.mlp_norm, (shift2, scale2)),
        **_gated("mlp.down", mlp.down, gate2),
    }


def _gain(norm: Norm) -> Tensor:
    assert norm.weight is not None
    return upcast(norm.weight)


def _after_norm(
    name: str, layer: Linear, norm: Norm, modulation: tuple[Tensor, Tensor] | None = None
) -> Weights:
    gain = _gain(norm)
    shift = None if norm.bias is None else upcast(norm.bias)
    if modulation is not None:
        shift, scale = modulation
        gain = gain * (1 + scale)
    weights = {f"{name}.weight": (layer.weight * gain).to(layer.weight.dtype)}
    if shift is not None:
        bias = (layer.weight * shift).sum(1)
        if layer.bias is not None:
            bias = bias + layer.bias
        weights[f"{name}.bias"] = bias.to(layer.weight.dtype)
    return weights


def _gated(name: str, layer: Linear, gate: Tensor) -> Weights:
    weights = {f"{name}.weight": (gate[:, None] * layer.weight).to(layer.weight.dtype)}
    if layer.bias is not None:
        weights[f"{name}.bias"] = (gate * layer.bias).to(layer.weight.dtype)
    return weights
