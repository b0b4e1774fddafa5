"""Parts that both kinds of block share.

Matmuls run in the weights' type. The residual stream, norms and rotary phases stay in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .cache import KeyValueCache
from .config import CONDITIONING_WIDTH, NetworkConfig

Rotation = tuple[Tensor, Tensor]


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

    def forward(self, h: Tensor) -> Tensor:
        if self.centred:
            return F.layer_norm(h, h.shape[-1:], widen(self.weight), eps=1e-5)
        return F.rms_norm(h, h.shape[-1:], widen(self.weight), eps=1e-6)


def _frequencies(count: int, like: Tensor) -> Tensor:
    return 10000.0 ** (-torch.arange(count, device=like.device, dtype=like.dtype) / count)


def rotation(h: Tensor, head_width: int, start: int) -> Rotation:
    """Cosines and sines [L, head_width / 2] for the positions of h [B, L, d], from `start`."""
    positions = torch.arange(start, start + h.shape[1], device=h.device, dtype=h.dtype)
    phases = positions[:, None] * _frequencies(head_width // 2, h)
    return phases.cos(), phases.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn channel k of x [..., L, head_width] together with channel k + head_width / 2."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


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
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return rotate(q, *rotary), rotate(k, *rotary), v

    def forward(
        self, x: Tensor, rotary: Rotation, attended: Tensor | None, cache: KeyValueCache | None
    ) -> Tensor:
        q, k, v = self.project(x, rotary)
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.causal:
            # Padding lies on the right, where causal attention never looks.
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)
        else:
            keys = None if attended is None else attended[:, None, None, :]
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=keys)
        return self.out(mixed.transpose(1, 2).flatten(2))


class NoiseEmbedding(nn.Module):
    """The noise level sigma = -log(alpha) [B] as a conditioning vector g [B, 1, c]."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Linear(2 * CONDITIONING_WIDTH, CONDITIONING_WIDTH)
        self.second = Linear(CONDITIONING_WIDTH, CONDITIONING_WIDTH)

    def forward(self, sigma: Tensor) -> Tensor:
        phases = sigma[:, None, None] * _frequencies(CONDITIONING_WIDTH, sigma)
        features = torch.cat([phases.cos(), phases.sin()], dim=-1)
        return F.silu(self.second(F.silu(self.first(features))))
