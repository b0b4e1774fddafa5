"""The transformer block, in its two kinds, and a stack of blocks that can repeat."""

from collections.abc import Callable, Iterable

import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .activation import gelu
from .cache import KeyValueCache
from .compiling import call_compiled
from .config import CONDITIONING_WIDTH, NetworkConfig
from .layers import Attention, Linear, Norm, at, widen, zeroed
from .rotary import Rotation

LoopObserver = Callable[[int, Tensor], None]


class AdaptiveStop:
    """Ends a sequence's looping once |Hk - Hk-1| / |Hk| < tolerance, over all its positions.

    After a forward pass, `loops` [B] holds the number that each sequence took.
    """

    loops: Tensor

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance


class FeedForward(nn.Module):
    """tanh-GELU with biases in the DiT block, SwiGLU without them in the other."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.gated = config.block == "swiglu"
        inner = config.mlp_width
        self.up = Linear(config.width, 2 * inner if self.gated else inner, bias=not self.gated)
        self.down = Linear(inner, config.width, bias=not self.gated)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, value = self.up(x).chunk(2, dim=-1)
            return self.down(F.silu(gate) * value)
        return self.down(gelu(self.up(x)))


class Block(nn.Module):
    """A pre-norm block. When modulated, each of its two branches is

    h <- h + gate * Dropout(branch(Norm(h) * (1 + scale) + shift)).
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.attention_norm = Norm(config)
        self.attention = Attention(config)
        self.mlp_norm = Norm(config)
        self.mlp = FeedForward(config)
        self.dropout = nn.Dropout(config.dropout)
        self.modulation = (
            zeroed(Linear(CONDITIONING_WIDTH, 6 * config.width)) if config.modulated else None
        )
        self.timed, self.compiled = config.time_conditioning, False

    def forward(
        self,
        h: Tensor,
        g: Tensor | None,
        rotary: Rotation,
        attended: Tensor | None,
        cache: KeyValueCache | None,
        wanted: Tensor | None,
    ) -> Tensor:
        """With `wanted` [N], all that follows the attention runs at those positions alone."""
        arguments = (h, g, rotary, attended, cache, wanted)
        if not self.compiled:
            return self._compute(*arguments)
        # A target network sees only some rows of each micro-batch.
        by_row = [] if self.training else [h, attended, g if self.timed else None]
        varying = [x for x in (wanted, *by_row) if x is not None]
        return call_compiled(Block._compute, self, *arguments, varying=varying)

    def _compute(
        self,
        h: Tensor,
        g: Tensor | None,
        rotary: Rotation,
        attended: Tensor | None,
        cache: KeyValueCache | None,
        wanted: Tensor | None,
    ) -> Tensor:
        context = (rotary, attended, cache, wanted)
        if self.modulation is None:
            h = at(h, wanted) + self.dropout(self.attention(self.attention_norm(h), *context))
            return h + self.dropout(self.mlp(self.mlp_norm(h)))
        shift1, scale1, gate1, shift2, scale2, gate2 = widen(self.modulation(g)).chunk(6, dim=-1)
        mixed = self.attention(self.attention_norm(h, (shift1, scale1)), *context)
        h = at(h, wanted).addcmul(gate1, self.dropout(mixed))
        return h.addcmul(gate2, self.dropout(self.mlp(self.mlp_norm(h, (shift2, scale2)))))


class Stack(nn.ModuleDict):
    """Consecutive blocks, keyed by their depth in the network.

    The repetition happens inside one forward call, so that ZeRO-3 can gather the shared
    weights once, however often they are used.
    """

    def __init__(self, config: NetworkConfig, depths: Iterable[int]) -> None:
        super().__init__({str(depth): Block(config) for depth in depths})
        self.recompute = False

    def forward(
        self,
        h: Tensor,
        g: Tensor | None,
        rotary: Rotation,
        attended: Tensor | None,
        cache: KeyValueCache | None,
        repeats: int = 1,
        observer: LoopObserver | None = None,
        disturb: Callable[[int, Tensor], Tensor] | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """`wanted` is for the last block of a stack that does not repeat."""
        for repeat in range(1, repeats + 1):
            if disturb is not None:
                h = disturb(repeat, h)
            for number, block in enumerate(self.values(), 1):
                arguments = (h, g, rotary, attended, cache, wanted if number == len(self) else None)
                if self.recompute and h.requires_grad:
                    # The reentrant form reduces a shared block's gradient twice under ZeRO.
                    h = checkpoint(block, *arguments, use_reentrant=False)
                else:
                    h = block(*arguments)
            if observer is not None:
                observer(repeat, h)
        return h
