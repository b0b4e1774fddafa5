"""The dense eager baseline: our DiT's weights, used in the way of the field's reference code.

Every operation is a separate one, every position is projected, and the loss and the sampler work
on whole batch x length x vocabulary tensors. On a GPU it trains under bf16 autocast, and
samples in float32, as `pretrain sample` does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pretrain.network.transformer import LoopedTransformer

IMPOSSIBLE = -1e6


def _linear(layer: nn.Module, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _modulated(norm: nn.Module, h: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(h, h.shape[-1:]) * norm.weight * (1 + scale) + shift


def _logits(network: LoopedTransformer, ids: Tensor) -> Tensor:
    config, h = network.config, network.embedding(ids)
    g = network.noise_embedding(h.new_zeros(len(h)))
    half = config.width // config.heads // 2
    steps = torch.arange(max(half, ids.shape[1]), device=ids.device)
    phases = (steps[: ids.shape[1], None] * 1e4 ** (-steps[:half] / half)).repeat(1, 2)[:, None]
    cos, sin = phases.cos(), phases.sin()

    def rotary(x: Tensor) -> Tensor:
        turned = torch.cat([-x[..., half:], x[..., :half]], -1)
        return x * cos.to(x.dtype) + turned * sin.to(x.dtype)

    for stack in (network.head_blocks, network.mid_blocks, network.tail_blocks):
        for block in stack.values():
            shift1, scale1, gate1, shift2, scale2, gate2 = _linear(block.modulation, g).chunk(6, -1)
            qkv = _linear(block.attention.qkv, _modulated(block.attention_norm, h, shift1, scale1))
            q, k, v = qkv.unflatten(-1, (3, config.heads, -1)).unbind(2)
            heads = (x.transpose(1, 2) for x in (rotary(q), rotary(k), v))
            mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            h = h + gate1 * _linear(block.attention.out, mixed)
            inner = _linear(block.mlp.up, _modulated(block.mlp_norm, h, shift2, scale2))
            h = h + gate2 * _linear(block.mlp.down, F.gelu(inner, approximate="tanh"))
    shift, scale = _linear(network.final_modulation, g).chunk(2, -1)
    return _linear(network.output, _modulated(network.final_norm, h, shift, scale))


def log_probabilities(network: LoopedTransformer, xt: Tensor) -> Tensor:
    """log f [B, L, V]: never the mask, and a visible token for certain."""
    with torch.autocast("cuda", torch.bfloat16, enabled=xt.is_cuda and torch.is_grad_enabled()):
        logits = _logits(network, xt).float()
    logits[..., network.config.mask_id] += IMPOSSIBLE
    log_f, visible = logits - logits.logsumexp(-1, keepdim=True), xt != network.config.mask_id
    log_f[visible] = IMPOSSIBLE
    log_f[visible, xt[visible]] = 0
    return log_f


def loss(network: LoopedTransformer, xt: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    return (-log_probabilities(network, xt).gather(2, x0[..., None])[..., 0] / t[:, None]).sum()


@torch.no_grad()
def sample(network: LoopedTransformer, rows: int, steps: int) -> Tensor:
    """Ancestral sampling with one float64 Gumbel draw over the tokens and the mask together."""
    mask, device = network.config.mask_id, network.embedding.weight.device
    x = torch.full((rows, network.config.length), mask, device=device)
    for step in range(steps):
        t, s = 1 - step / steps, 1 - (step + 1) / steps
        weights = log_probabilities(network, x).double().exp() * (t - s)
        weights[..., mask] = s
        drawn = (weights / (1e-10 - (torch.rand_like(weights) + 1e-10).log())).argmax(-1)
        x = torch.where(x == mask, drawn, x)
    return x
