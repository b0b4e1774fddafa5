"""The parts of a block.

Matmuls run in the weights' type. The residual stream, norms and rotary phases stay in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .block_context import BlockContext
from .block_shape import BlockKind, BlockShape, Matrix
from .config import CONDITIONING_WIDTH, NetworkConfig
from .rotary import Rotation, frequencies, rotary_rates, turned

# With `neighbour_init`, the attention logit that a head's own neighbour starts with.
NEIGHBOUR_SCORE = 9.0
# In a block whose other norms are not RMSNorms.
_QK_NORM_EPS = 1e-6


def widen(x: Tensor) -> Tensor:
    """Half precision becomes float32; float64 stays, so that tests can be exact."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class Linear(nn.Linear):
    """A linear layer that takes float32 activations whatever its weights' type."""

    @classmethod
    def of(cls, matrix: Matrix) -> "Linear":
        return cls(matrix.inputs, sum(matrix.outputs), bias=matrix.has_bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


class Norm(nn.Module):
    """Training may fold the weight and the bias into the next matrix, and leave none here."""

    weight: Tensor | None

    def __init__(self, width: int, kind: BlockKind) -> None:
        super().__init__()
        self.centred = kind.norm == "layer"
        self.eps = kind.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if kind.norm_bias else None

    def forward(self, h: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With a shift and a scale that broadcast, this is LayerNorm(h) * (1 + scale) + shift."""
        shape = h.shape[-1:]
        gain = None if self.weight is None else widen(self.weight)
        if not self.centred:
            return F.rms_norm(h, shape, gain, eps=self.eps)
        if modulation is None:
            bias = None if self.bias is None else widen(self.bias)
            return F.layer_norm(h, shape, gain, bias, eps=self.eps)
        assert gain is not None
        shift, scale = modulation
        gain = gain * (1 + scale)
        if gain.shape[:2] == (1, 1):
            return F.layer_norm(h, shape, gain.flatten(), shift.flatten(), eps=self.eps)
        return shift.addcmul(F.layer_norm(h, shape, eps=self.eps), gain)


def at(x: Tensor, wanted: Tensor | None) -> Tensor:
    """x [B, L, d] at some positions [N] of the flattened batch, as one row [1, N, d]."""
    return x if wanted is None else x.flatten(0, 1).index_select(0, wanted)[None]


def _normalised(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """RMSNorm of each head's channels, if there is a gain."""
    if gain is None:
        return x
    return F.rms_norm(widen(x), gain.shape, widen(gain), eps=eps).to(x.dtype)


def _neighbour_biases(config: NetworkConfig, like: Tensor) -> Tensor:
    """Query and key biases with which each head starts by attending to one nearby position.

    The query's bias is the key's, turned as by that offset, so the rotary score peaks there.
    """
    head = torch.arange(config.heads, device=like.device)[:, None]
    # -1, -2, -3... in a causal network, and otherwise 1, -1, 2, -2...
    offsets = -(head + 1) if config.causal else (head // 2 + 1) * (1 - 2 * (head % 2))
    shape = config.block_shape
    rates = rotary_rates(shape, like)
    # The slow channels cannot tell neighbours apart, and are left to the content.
    is_fast = rates > 0.05
    amplitudes = is_fast * (NEIGHBOUR_SCORE * shape.head_width**0.5 / is_fast.sum()).sqrt()
    angles = torch.cat([offsets, offsets.new_zeros(shape.kv_heads, 1)]) * rates
    return torch.cat([amplitudes * angles.cos(), amplitudes * angles.sin()], dim=-1).flatten()


class Attention(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        shape = config.block_shape
        self.head_width = shape.head_width
        self.heads = (shape.heads, shape.kv_heads, shape.kv_heads)
        self.eps = shape.kind.norm_eps if shape.kind.norm == "rms" else _QK_NORM_EPS
        self.qkv = Linear.of(shape.matrices.qkv)
        self.out = Linear.of(shape.matrices.out)
        # With QK-norm, one gain for the queries' channels and one for the keys'. Heads share them.
        self.query_gain = nn.Parameter(torch.ones(shape.head_width)) if shape.qk_norm else None
        self.key_gain = nn.Parameter(torch.ones(shape.head_width)) if shape.qk_norm else None
        queries_and_keys = slice(sum(shape.matrices.qkv.outputs[:2]))
        if config.neighbour_init:
            with torch.no_grad():
                self.qkv.bias[queries_and_keys] = _neighbour_biases(config, like=self.qkv.bias)
        elif config.local_init:
            # Equal query and key biases make the rotary score peak at distance zero. Without
            # that preference a small model sits at the unigram loss for hundreds of steps.
            nn.init.ones_(self.qkv.bias[queries_and_keys])

    def project(self, x: Tensor, rotary: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [B, H, L, D]."""
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_width)).split(self.heads, dim=2)
        q = _normalised(q, self.query_gain, self.eps)
        k = _normalised(k, self.key_gain, self.eps)
        if rotary is not None:
            q = turned(q, rotary)
            k = turned(k, rotary)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, context: BlockContext, wanted: Tensor | None) -> Tensor:
        q, k, v = self.project(x, context.rotary)
        if context.cache is not None:
            k, v = context.cache.extend(k, v)
        mixed = context.sight.attend(q, k, v)
        return self.out(at(mixed.transpose(1, 2).flatten(2), wanted))


class FeedForward(nn.Module):
    """SwiGLU, or GELU in its tanh form."""

    def __init__(self, shape: BlockShape) -> None:
        super().__init__()
        self.gated = shape.kind.mlp == "swiglu"
        self.up = Linear.of(shape.matrices.up)
        self.down = Linear.of(shape.matrices.down)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class NoiseEmbedding(nn.Module):
    """The noise level sigma = -log(alpha) [B] or [B, L] as a vector g [B, 1 or L, c]."""

    def __init__(self) -> None:
        super().__init__()
        self.first = Linear(2 * CONDITIONING_WIDTH, CONDITIONING_WIDTH)
        self.second = Linear(CONDITIONING_WIDTH, CONDITIONING_WIDTH)

    def forward(self, sigma: Tensor) -> Tensor:
        phases = sigma.view(len(sigma), -1, 1) * frequencies(CONDITIONING_WIDTH, sigma)
        features = torch.cat([phases.cos(), phases.sin()], dim=-1)
        return F.silu(self.second(F.silu(self.first(features))))
