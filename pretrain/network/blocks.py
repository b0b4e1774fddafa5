"""The transformer block, and a stack of blocks."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .block_context import BlockContext
from .compile_once import call_compiled
from .config import CONDITIONING_WIDTH, NetworkConfig
from .sight import Sight
from .sublayers import Attention, FeedForward, Linear, Norm, at, widen, zeroed


class Block(nn.Module):
    """A pre-norm block. When modulated, each of its two branches is

    h <- h + gate * Dropout(branch(Norm(h) * (1 + scale) + shift)).
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        shape = config.block_shape
        self.attention_norm = Norm(shape.width, shape.kind)
        self.attention = Attention(config)
        self.mlp_norm = Norm(shape.width, shape.kind)
        self.mlp = FeedForward(shape)
        self.dropout = nn.Dropout(config.dropout)
        self.modulation = None
        if config.modulated:
            self.modulation = zeroed(Linear(CONDITIONING_WIDTH, 6 * config.width))
        self.timed = config.time_conditioning
        self.compiled = False

    def forward(self, h: Tensor, context: BlockContext, wanted: Tensor | None = None) -> Tensor:
        """With `wanted` [N], all that follows the attention runs at those positions alone."""
        if not self.compiled:
            return self._compute(h, context, wanted)
        varying = [wanted]
        if not self.training:
            # A target network sees only some rows of each micro-batch.
            sight = context.sight
            mask = sight.mask if isinstance(sight, Sight) else sight.segments
            varying += [h, mask if mask is not None and len(mask) > 1 else None]
            if self.timed:
                varying.append(context.g)
        return call_compiled(
            Block._compute, self, h, context, wanted, varying=[x for x in varying if x is not None]
        )

    def _compute(self, h: Tensor, context: BlockContext, wanted: Tensor | None) -> Tensor:
        if self.modulation is None:
            mixed = self.attention(self.attention_norm(h), context, wanted)
            h = at(h, wanted) + self.dropout(mixed)
            return h + self.dropout(self.mlp(self.mlp_norm(h)))
        modulation = widen(self.modulation(context.g))
        shift1, scale1, gate1, shift2, scale2, gate2 = modulation.chunk(6, dim=-1)
        mixed = self.attention(self.attention_norm(h, (shift1, scale1)), context, wanted)
        h = at(h, wanted).addcmul(gate1, self.dropout(mixed))
        transformed = self.mlp(self.mlp_norm(h, (shift2, scale2)))
        return h.addcmul(gate2, self.dropout(transformed))


class Stack(nn.ModuleDict):
    """Consecutive blocks, keyed by their depth in the network."""

    def __init__(self, config: NetworkConfig, depths: Iterable[int]) -> None:
        super().__init__({str(depth): Block(config) for depth in depths})
        self.recompute = False

    def forward(
        self,
        h: Tensor,
        context: BlockContext,
        *,
        wanted: Tensor | None = None,
        last_context: BlockContext | None = None,
    ) -> Tensor:
        """`wanted` and `last_context` are for the last block."""
        for number, block in enumerate(self.values(), 1):
            if number < len(self):
                h = self._run(block, h, context, wanted=None)
            else:
                h = self._run(block, h, last_context or context, wanted)
        return h

    def _run(
        self, block: nn.Module, h: Tensor, context: BlockContext, wanted: Tensor | None
    ) -> Tensor:
        if self.recompute and h.requires_grad:
            # The reentrant form reduces a shared block's gradient twice under ZeRO.
            return checkpoint(block, h, context, wanted, use_reentrant=False)
        return block(h, context, wanted)
