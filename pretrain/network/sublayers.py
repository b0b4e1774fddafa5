"""Parts that both kinds of block share.

Matmuls run in the weights' type. The residual stream, norms and rotary phases stay in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block_context import BlockContext
from .config import CONDITIONING_WIDTH, NetworkConfig
from .rotary import Rotation, frequencies, turned

# With `neighbour_init`, the attention logit that a head's own neighbour starts with.
NEIGHBOUR_SCORE = 9.0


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
    """RMSNorm in the SwiGLU block, and otherwise LayerNorm. Only GPT-2's has a bias.

    Training may fold the weight and the bias into the next matrix, and leave none here.
    """

    weight: Tensor | None

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.centred = config.block != "swiglu"
        self.weight = nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.block == "gpt2" else None

    def forward(self, h: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With a shift and a scale [B or 1, 1, d], this is LayerNorm(h) * (1 + scale) + shift."""
        shape = h.shape[-1:]
        gain = None if self.weight is None else widen(self.weight)
        if not self.centred:
            return F.rms_norm(h, shape, gain, eps=1e-6)
        if modulation is None:
            bias = None if self.bias is None else widen(self.bias)
            return F.layer_norm(h, shape, gain, bias, eps=1e-5)
        assert gain is not None
        shift, scale = modulation
        gain = gain * (1 + scale)
        if len(gain) == 1:
            return F.layer_norm(h, shape, gain.flatten(), shift.flatten(), eps=1e-5)
        return shift.addcmul(F.layer_norm(h, shape, eps=1e-5), gain)


def at(x: Tensor, wanted: Tensor | None) -> Tensor:
    """x [B, L, d] at some positions [N] of the flattened batch, as one row [1, N, d]."""
    return x if wanted is None else x.flatten(0, 1).index_select(0, wanted)[None]


def _normalised(x: Tensor, gain: Tensor | None) -> Tensor:
    """RMSNorm of each head's channels, if there is a gain."""
    if gain is None:
        return x
    return F.rms_norm(widen(x), gain.shape, widen(gain), eps=1e-6).to(x.dtype)


def _neighbour_biases(config: NetworkConfig, like: Tensor) -> Tensor:
    """Query and key biases [2d] with which each head starts by attending to one nearby position.

    The query's bias is the key's, turned as by that offset, so the rotary score peaks there.
    """
    head = torch.arange(config.heads, device=like.device)[:, None]
    # -1, -2, -3... in a causal network, and otherwise 1, -1, 2, -2...
    offsets = -(head + 1) if config.causal else (head // 2 + 1) * (1 - 2 * (head % 2))
    head_width = config.width // config.heads
    rates = frequencies(head_width // 2, like)
    # The slow channels cannot tell neighbours apart, and are left to the content.
    is_fast = rates > 0.05
    amplitudes = is_fast * (NEIGHBOUR_SCORE * head_width**0.5 / is_fast.sum()).sqrt()
    angles = torch.stack([offsets * rates, torch.zeros_like(offsets) * rates])
    return torch.cat([amplitudes * angles.cos(), amplitudes * angles.sin()], dim=-1).flatten()


def _causal_past(left_padding: Tensor, *, queries: int, keys: int) -> Tensor:
    """[B, 1, queries, keys], for the last queries. Padding sees itself, so it is never NaN."""
    key = torch.arange(keys, device=left_padding.device)
    query = key[-queries:, None]
    return (key <= query) & (key >= left_padding[:, None, None, None]) | (key == query)


class Attention(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.causal = config.causal
        self.qkv = Linear(config.width, 3 * config.width, bias=config.attention_bias)
        self.out = Linear(config.width, config.width, bias=config.attention_bias)
        # With QK-norm, one gain for the queries' channels and one for the keys'. Heads share them.
        head_width = config.width // config.heads
        self.query_gain = nn.Parameter(torch.ones(head_width)) if config.qk_norm else None
        self.key_gain = nn.Parameter(torch.ones(head_width)) if config.qk_norm else None
        if config.neighbour_init:
            with torch.no_grad():
                self.qkv.bias[: 2 * config.width] = _neighbour_biases(config, like=self.qkv.bias)
        elif config.local_init:
            # Equal query and key biases make the rotary score peak at distance zero. Without
            # that preference a small model sits at the unigram loss for hundreds of steps.
            nn.init.ones_(self.qkv.bias[: 2 * config.width])

    def project(self, x: Tensor, rotary: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [B, H, L, D]."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q = _normalised(q, self.query_gain)
        k = _normalised(k, self.key_gain)
        if rotary is not None:
            q = turned(q, rotary)
            k = turned(k, rotary)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, context: BlockContext, wanted: Tensor | None) -> Tensor:
        q, k, v = self.project(x, context.rotary)
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        if context.left_padding is not None:
            visible = _causal_past(context.left_padding, queries=q.shape[2], keys=k.shape[2])
            mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible)
        elif self.causal:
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
