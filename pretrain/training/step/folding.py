"""Norms' gains, and adaLN where it is the same for every token, as parts of the next matrices.

    W (gain * x + shift) + b = (W * gain) x + (W shift + b)
    gate * (W x + b)         = (gate * W) x + gate * b

Dropout commutes with the gate. A folded block is a plain pre-norm block whose norms have no
weights, so no gain, shift or gate needs its gradient summed over the tokens.
"""

from torch import Tensor, nn

from pretrain.network.layers import Linear, Norm, TransformerLayer, call_compiled, upcast
from pretrain.network.transformer import LoopedTransformer

Weights = dict[str, Tensor]


def folded_weights(network: LoopedTransformer) -> Weights:
    """Differentiable, and by the names that they have after `strip`."""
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


def strip(network: LoopedTransformer) -> None:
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
