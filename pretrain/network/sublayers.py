"""Parts that both kinds of block share.

Matmuls run in the weights' type. The residual stream, norms and rotary phases stay in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block_context import BlockContext
from .config import CONDITIONING_WIDTH, NetworkConfig
from .rotary import Rotation, frequencies, turned


def widen(x: Tensor) -> Tensor:
    """Half precision becomes float32; float64 stays, so that tests can be exact."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Linear(nn.Linear):
    """A linear layer that takes float32 activations whatever its weights' type."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class Norm(nn.Module):
    """A gain and no bias: LayerNorm in the DiT block, RMSNorm in the SwiGLU block."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.centred = config.block == "dit"
        self.weight = nn.Parameter(torch.ones(config.width))

    def forward(self, h: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With a shift and a scale [B or 1, 1, d], this is LayerNorm(h) * (1 + scale) + shift."""
        shape = h.shape[-1:]
        gain = widen(self.weight)
        if not self.centred:
            return F.rms_norm(h, shape, gain, eps=1e-6)
        if modulation is None:
            return F.layer_norm(h, shape, gain, eps=1e-5)
        shift, scale = modulation
        gain = gain * (1 + scale)
        if len(gain) == 1:
            return F.layer_norm(h, shape, gain.flatten(), shift.flatten(), eps=1e-5)
        return shift.addcmul(F.layer_norm(h, shape, eps=1e-5), gain)


def at(x: Tensor, wanted: Tensor | None) -> Tensor:
    """x [B, L, d] at some positions [N] of the flattened batch, as one row [1, N, d]."""
    return x if wanted is None else x.flatten(0, 1).index_select(0, wanted)[None]


class Attention(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.causal = config.causal
        self.qkv = Linear(config.width, 3 * config.width, bias=config.attention_bias)
        self.out = Linear(config.width, config.width, bias=config.attention_bias)
        if config.local_init:
            # Equal query and key biases make the rotary score peak at distance zero. Without
            # that preference a small model sits at the unigram loss for hundreds of steps.
            nn.init.ones_(self.qkv.bias[: 2 * config.width])

    def project(self, x: Tensor, rotary: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [B, H, L, D]."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = turned(q, rotary)
        k = turned(k, rotary)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, context: BlockContext, wanted: Tensor | None) -> Tensor:
        q, k, v = self.project(x, context.rotary)
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        if self.causal:
            # Padding lies on the right, where causal attention never looks.
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
        else:
            keys = None if context.attended is None else context.attended[:, None, None, :]
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=keys)
        return self.out(at(mixed.transpose(1, 2).flatten(2), wanted))


class NoiseEmbedding(nn.Module):
    """The noise level sigma = -log(alpha) [B] as a conditioning vector g [B, 1, c]."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Linear(2 * CONDITIONING_WIDTH, CONDITIONING_WIDTH)
        self.second = Linear(CONDITIONING_WIDTH, CONDITIONING_WIDTH)

    def forward(self, sigma: Tensor) -> Tensor:
        phases = sigma[:, None, None] * frequencies(CONDITIONING_WIDTH, sigma)
        features = torch.cat([phases.cos(), phases.sin()], dim=-1)
        return F.silu(self.second(F.silu(self.first(features))))
