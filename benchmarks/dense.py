"""The dense eager baseline: our DiT's weights, used in the way of the field's reference code.

Every operation is a separate one, every position is projected, and the loss and the sampler work
on whole batch x length x vocabulary tensors. On a GPU it trains under bf16 autocast, and
samples in float32, as `pretrain sample` does.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer

IMPOSSIBLE = -1e6

Rotary = Callable[[Tensor], Tensor]


def _linear(layer: nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _modulated(norm: nn.Module, h: Tensor, *, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:]) * norm.weight * (1 + scale) + shift


def _rotary(config: NetworkConfig, ids: Tensor) -> Rotary:
    length = ids.shape[1]
    half = config.width // config.heads // 2
    steps = torch.arange(max(half, length), device=ids.device)
    frequencies = 1e4 ** (-steps[:half] / half)
    phases = steps[:length, None] * frequencies
    phases = phases.repeat(1, 2)[:, None]
    cos = phases.cos()
    sin = phases.sin()

    def rotate(x: Tensor) -> Tensor:
        turned = torch.cat([-x[..., half:], x[..., :half]], dim=-1)
        return x * cos.to(x.dtype) + turned * sin.to(x.dtype)

    return rotate


def _attention(attention: nn.Module, x: Tensor, rotary: Rotary, heads: int) -> Tensor:
    qkv = _linear(attention.qkv, x)
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).unbind(dim=2)
    q = rotary(q).transpose(1, 2)
    k = rotary(k).transpose(1, 2)
    v = v.transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, k, v)
    return _linear(attention.out, mixed.transpose(1, 2).flatten(start_dim=2))


def _mlp(mlp: nn.Module, x: Tensor) -> Tensor:
    inner = _linear(mlp.up, x)
    return _linear(mlp.down, F.gelu(inner, approximate="tanh"))


def _logits(network: LoopedTransformer, ids: Tensor) -> Tensor:
    config = network.config
    h = network.embedding(ids)
    g = network.noise_embedding(h.new_zeros(len(h)))
    rotary = _rotary(config, ids)
    for stack in (network.head_blocks, network.loop.mid_blocks, network.tail_blocks):
        for block in stack.values():
            modulation = _linear(block.modulation, g)
            shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=-1)
            x = _modulated(block.attention_norm, h, shift=shift1, scale=scale1)
            h = h + gate1 * _attention(block.attention, x, rotary, config.heads)
            x = _modulated(block.mlp_norm, h, shift=shift2, scale=scale2)
            h = h + gate2 * _mlp(block.mlp, x)
    shift, scale = _linear(network.final_modulation, g).chunk(2, dim=-1)
    x = _modulated(network.final_norm, h, shift=shift, scale=scale)
    return _linear(network.output, x)


def log_probabilities(network: LoopedTransformer, xt: Tensor) -> Tensor:
    """log f [B, L, V]: never the mask, and a visible token for certain."""
    with torch.autocast("cuda", torch.bfloat16, enabled=xt.is_cuda and torch.is_grad_enabled()):
        logits = _logits(network, xt).float()
    logits[..., network.config.mask_id] += IMPOSSIBLE
    log_f = logits - logits.logsumexp(-1, keepdim=True)
    visible = xt != network.config.mask_id
    log_f[visible] = IMPOSSIBLE
    log_f[visible, xt[visible]] = 0
    return log_f


def loss(network: LoopedTransformer, *, xt: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    log_f = log_probabilities(network, xt)
    log_f_of_x0 = log_f.gather(dim=2, index=x0[..., None])[..., 0]
    return (-log_f_of_x0 / t[:, None]).sum()


def _gumbel_draw(weights: Tensor) -> Tensor:
    exponential = 1e-10 - (torch.rand_like(weights) + 1e-10).log()
    return (weights / exponential).argmax(dim=-1)


@torch.no_grad()
def sample(network: LoopedTransformer, *, rows: int, steps: int) -> Tensor:
    """Ancestral sampling with one float64 Gumbel draw over the tokens and the mask together."""
    mask = network.config.mask_id
    device = network.embedding.weight.device
    x = torch.full((rows, network.config.length), mask, device=device)
    for step in range(steps):
        t = 1 - step / steps
        s = 1 - (step + 1) / steps
        weights = log_probabilities(network, x).double().exp() * (t - s)
        weights[..., mask] = s
        drawn = _gumbel_draw(weights)
        x = torch.where(x == mask, drawn, x)
    return x
