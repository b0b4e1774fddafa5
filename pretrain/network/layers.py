"""The transformer layer and its parts.

Matmuls run in the weights' type. The residual stream, norms and rotary phases stay in float32.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pretrain.network.attention import (
    AttentionMask,
    Cache,
    Rotation,
    apply_rotary,
    frequencies,
    rotary_rates,
)
from pretrain.network.config import (
    CONDITIONING_WIDTH,
    LayerKind,
    LayerShape,
    Matrix,
    NetworkConfig,
    Place,
)
from pretrain.network.doubled_row import DoubledRowMask
from pretrain.network.foreign import Foreign

# With `neighbour_init`, the attention logit that a head's own neighbour starts with.
NEIGHBOUR_SCORE = 9.0
# In a layer whose other norms are not RMSNorms.
_QK_NORM_EPS = 1e-6
# One graph for each kind of call, such as online or target, first or last layer, and the rows.
_MOST_GRAPHS = 128
# torch would make graphs of their own for the sizes 0 and 1.
_SMALLEST_SIZE = 2


class LayerContext(NamedTuple):
    """What every layer of one forward pass is given besides its input."""

    # The noise level as a vector [B or 1, L or 1, c], for a network that is conditioned on it.
    g: Tensor | None
    rotary: Rotation | None
    attention_mask: AttentionMask | DoubledRowMask
    cache: Cache | None
    # The loop alone reads these two: each position's text [B, L], which is 0 at padding, and the
    # deviation [B, L, 1] of the noise that `loop.mask_noise` adds.
    segments: Tensor | None = None
    mask_noise: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend over heads [B, L, H, D], with the rotary positions, the cache and the mask."""
        q, k, v = (x.transpose(1, 2) for x in (self.rotated(q), self.rotated(k), v))
        if self.cache is not None:
            k, v = self.cache.extend(k, v)
        return self.attention_mask.attend(q, k, v).transpose(1, 2)

    def rotated(self, x: Tensor) -> Tensor:
        return x if self.rotary is None else apply_rotary(x, self.rotary)

    def for_last_layer(self) -> "LayerContext":
        """The last layer need not compute a doubled row's clean half, which nothing reads."""
        if isinstance(self.attention_mask, AttentionMask):
            return self
        return self._replace(attention_mask=self.attention_mask._replace(noisy_only=True))

    def of_rows(self, rows: Tensor) -> "LayerContext":
        def own(x: Tensor) -> Tensor:
            return x if len(x) == 1 else x[rows]

        assert isinstance(self.attention_mask, AttentionMask)
        mask = self.attention_mask.mask
        return self._replace(
            g=None if self.g is None else own(self.g).expand(len(rows), -1, -1),
            rotary=None if self.rotary is None else Rotation(*map(own, self.rotary)),
            attention_mask=self.attention_mask._replace(mask=None if mask is None else mask[rows]),
            segments=None if self.segments is None else own(self.segments),
            mask_noise=None if self.mask_noise is None else own(self.mask_noise),
        )


def upcast(x: Tensor) -> Tensor:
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

    def __init__(self, width: int, kind: LayerKind) -> None:
        super().__init__()
        self.centred = kind.norm == "layer"
        self.eps = kind.norm_eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if kind.norm_bias else None

    def forward(self, h: Tensor, modulation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """With a shift and a scale that broadcast, this is LayerNorm(h) * (1 + scale) + shift."""
        shape = h.shape[-1:]
        gain = None if self.weight is None else upcast(self.weight)
        if not self.centred:
            return F.rms_norm(h, shape, gain, eps=self.eps)
        if modulation is None:
            bias = None if self.bias is None else upcast(self.bias)
            return F.layer_norm(h, shape, gain, bias, eps=self.eps)
        assert gain is not None
        shift, scale = modulation
        gain = gain * (1 + scale)
        if gain.shape[:2] == (1, 1):
            return F.layer_norm(h, shape, gain.flatten(), shift.flatten(), eps=self.eps)
        return shift.addcmul(F.layer_norm(h, shape, eps=self.eps), gain)


def select_positions(x: Tensor, output_positions: Tensor | None) -> Tensor:
    """Return x [B, L, d] at some positions [N] of the flattened batch, as one row [1, N, d]."""
    return (
        x if output_positions is None else x.flatten(0, 1).index_select(0, output_positions)[None]
    )


def _normalised(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """Apply RMSNorm to each head's channels, if there is a gain."""
    if gain is None:
        return x
    return F.rms_norm(upcast(x), gain.shape, upcast(gain), eps=eps).to(x.dtype)


def _neighbour_biases(config: NetworkConfig, like: Tensor) -> Tensor:
    """Return query and key biases with which each head starts by attending to one neighbour.

    The query's bias is the key's, rotated as by that offset, so the rotary score peaks there.
    """
    head = torch.arange(config.heads, device=like.device)[:, None]
    # -1, -2, -3... in a causal network, and otherwise 1, -1, 2, -2...
    offsets = -(head + 1) if config.causal else (head // 2 + 1) * (1 - 2 * (head % 2))
    shape = config.layer_shape
    rates = rotary_rates(shape, like)
    # The slow channels cannot tell neighbours apart, and are left to the content.
    is_fast = rates > 0.05
    amplitudes = is_fast * (NEIGHBOUR_SCORE * shape.head_width**0.5 / is_fast.sum()).sqrt()
    angles = torch.cat([offsets, offsets.new_zeros(shape.kv_heads, 1)]) * rates
    return torch.cat([amplitudes * angles.cos(), amplitudes * angles.sin()], dim=-1).flatten()


class Attention(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        shape = config.layer_shape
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

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values [B, L, H, D]."""
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_width)).split(self.heads, dim=2)
        return _normalised(q, self.query_gain, self.eps), _normalised(k, self.key_gain, self.eps), v

    def forward(
        self, x: Tensor, context: LayerContext, output_positions: Tensor | None = None
    ) -> Tensor:
        mixed = context.attend(*self.project(x))
        return self.out(select_positions(mixed.flatten(2), output_positions))


def foreign_at(place: Place, config: NetworkConfig) -> Foreign | None:
    """Build the module that another package has for this place, if there is one."""
    own = config.module(place)
    return None if own is None else Foreign(own, config, Attention)


class FeedForward(nn.Module):
    """The MLP, with SwiGLU or with GELU in its tanh form."""

    def __init__(self, shape: LayerShape) -> None:
        super().__init__()
        self.gated = shape.kind.mlp == "swiglu"
        self.up = Linear.of(shape.matrices.up)
        self.down = Linear.of(shape.matrices.down)

    def forward(self, x: Tensor, context: LayerContext | None = None) -> Tensor:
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


class TransformerLayer(nn.Module):
    """A pre-norm layer. When modulated, each of its two branches is

    h <- h + gate * Dropout(branch(Norm(h) * (1 + scale) + shift)).
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        shape = config.layer_shape
        self.attention_norm = Norm(shape.width, shape.kind)
        self.attention = foreign_at("attention", config) or Attention(config)
        self.mlp_norm = Norm(shape.width, shape.kind)
        self.mlp = foreign_at("mlp", config) or FeedForward(shape)
        self.dropout = nn.Dropout(config.dropout)
        self.modulation = None
        if config.modulated:
            self.modulation = zeroed(Linear(CONDITIONING_WIDTH, 6 * config.width))
        self.timed = config.time_conditioning
        self.compiled = False

    def forward(
        self, h: Tensor, context: LayerContext, output_positions: Tensor | None = None
    ) -> Tensor:
        """With `output_positions` [N], all that follows the attention runs there alone."""
        if not self.compiled:
            return self._compute(h, context, output_positions)
        varying = [output_positions]
        if not self.training:
            # A target network sees only some rows of each micro-batch.
            own = context.attention_mask
            mask = own.mask if isinstance(own, AttentionMask) else own.segments
            varying += [h, mask if mask is not None and len(mask) > 1 else None]
            if self.timed:
                varying.append(context.g)
        given = [x for x in varying if x is not None]
        return call_compiled(
            TransformerLayer._compute, self, h, context, output_positions, varying=given
        )

    def _compute(self, h: Tensor, context: LayerContext, output_positions: Tensor | None) -> Tensor:
        if self.modulation is None:
            mixed = self.attention(self.attention_norm(h), context, output_positions)
            h = select_positions(h, output_positions) + self.dropout(mixed)
            return h + self.dropout(self.mlp(self.mlp_norm(h), context))
        modulation = upcast(self.modulation(context.g))
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=-1)
        mixed = self.attention(self.attention_norm(h, (shift1, scale1)), context, output_positions)
        h = select_positions(h, output_positions).addcmul(gate1, self.dropout(mixed))
        transformed = self.mlp(self.mlp_norm(h, (shift2, scale2)), context)
        return h.addcmul(gate2, self.dropout(transformed))


class Stack(nn.ModuleDict):
    """Consecutive layers, keyed by their depth in the network."""

    def __init__(self, config: NetworkConfig, depths: Iterable[int]) -> None:
        super().__init__()
        for depth in depths:
            self[str(depth)] = foreign_at("layer", config) or TransformerLayer(config)
        self.recompute = False

    def forward(
        self,
        h: Tensor,
        context: LayerContext,
        *,
        output_positions: Tensor | None = None,
        last_context: LayerContext | None = None,
    ) -> Tensor:
        """`output_positions` and `last_context` are for the last layer."""
        for number, layer in enumerate(self.values(), 1):
            if number < len(self):
                h = self._run(layer, h, context, output_positions=None)
            else:
                h = self._run(layer, h, last_context or context, output_positions)
        return h

    def _run(
        self, layer: nn.Module, h: Tensor, context: LayerContext, output_positions: Tensor | None
    ) -> Tensor:
        if self.recompute and h.requires_grad:
            # The reentrant form reduces a shared layer's gradient twice under ZeRO.
            return checkpoint(layer, h, context, output_positions, use_reentrant=False)
        return layer(h, context, output_positions)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
    # That cache's key leaves out the attention back end, so it could give another run's kernel.
    torch._functorch.config.enable_autograd_cache = False
    # This optimisation makes one graph for fewer than 4,096 positions, and another for more.
    options: dict[str, Any] = {"triton.mix_order_reduction": False}
    known = torch._inductor.list_options()
    supported = {name: value for name, value in options.items() if name in known}
    return torch.compile(function, dynamic=False, options=supported)


def call_compiled(function: Callable[..., Any], *arguments: Any, varying: Iterable[Tensor]) -> Any:
    """Compile the function once, though the `varying` arguments' first dimension changes."""
    for tensor in varying:
        if len(tensor) < _SMALLEST_SIZE:
            return function(*arguments)
        torch._dynamo.mark_dynamic(tensor, 0)
    return _compiled(function)(*arguments)


def enough_to_compile(positions: Tensor) -> Tensor:
    """Append position 0 until there are enough positions for a layer to run compiled.

    An uncompiled layer gives its gradients in another order, and all ranks must keep to one.
    """
    return F.pad(positions, (0, max(0, _SMALLEST_SIZE - len(positions))))
