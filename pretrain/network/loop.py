"""LoopMDM's loop, as its authors' code has it: Hk = LayerNorm(mid(Hk-1) + H0), for k = 1..S.

Without `loop_add_input` and `loop_norm`, this is the paper's equation 4: Hk = mid(Hk-1).
"""

from functools import partial

import torch
from torch import Tensor, nn

from pretrain.network.config import LAYER_KINDS, NetworkConfig
from pretrain.network.layers import LayerContext, Norm, Stack, foreign_at, upcast


class AdaptiveStop:
    """A sequence stops looping once |Hk - Hk-1| / |Hk| < tolerance.

    After a forward pass, `loops` [B] and `states` [B, L, d] hold each sequence's S and HS.
    """

    loops: Tensor
    states: Tensor

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def rows_still_moving(
        self, k: int, before: Tensor, after: Tensor, segments: Tensor | None
    ) -> Tensor:
        """Record loop k of the sequences that took it, and return the rows that go on."""
        if k == 1:
            self._rows = torch.arange(len(after), device=after.device)
            self.loops = torch.empty_like(self._rows)
            self.states = torch.empty_like(after)
        self.loops[self._rows] = k
        self.states[self._rows] = after
        change = _row_norms(after - before, segments)
        moving = (change >= self.tolerance * _row_norms(after, segments)).nonzero()[:, 0]
        self._rows = self._rows[moving]
        return moving


def _row_norms(h: Tensor, segments: Tensor | None) -> Tensor:
    """Return the norm [B] of each sequence's states, without those at padding."""
    if segments is not None:
        h = torch.where(segments[..., None] != 0, h, 0)
    return h.flatten(1).norm(dim=1)


class Loop(nn.Module):
    """All S loops lie in one call, so that ZeRO-3 gathers their shared weights only once."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.mid_blocks = Stack(config, range(config.loop_start, config.loop_end))
        # It is the DiT's LayerNorm, whichever norm the layers have.
        self.loop_norm = (
            Norm(config.width, LAYER_KINDS["dit"]) if config.loop_norm else nn.Identity()
        )
        self.loop_gate = nn.Parameter(torch.zeros(config.width)) if config.loop_gate else None
        self.loop_rule = foreign_at("loop", config)

    def forward(
        self, h0: Tensor, context: LayerContext, *, loops: int, stop: AdaptiveStop | None = None
    ) -> Tensor:
        """Return HS [B, L, d] for S = `loops`. With `stop`, a settled sequence leaves the batch.

        S = 0 leaves the layers out. It keeps the addition and the norm, which the tail expects.
        """
        if loops == 0:
            return self._gated(self._add_and_norm(h0, h0), closed=h0, loops=loops)
        h = h0
        for k in range(1, loops + 1):
            before = h
            layers = partial(self._layers, k, h0, context)
            if self.loop_rule is None:
                mid = layers(before)
                h = self._add_and_norm(mid, h0)
                h = self._gated(h, closed=mid if k == 1 else before, loops=loops)
            else:
                h = self.loop_rule(before, context, layers=layers, h0=h0, k=k)
            if stop is not None:
                moving = stop.rows_still_moving(k, before, h, context.segments)
                if not len(moving):
                    break
                h, h0, context = h[moving], h0[moving], context.of_rows(moving)
        return h if stop is None else stop.states

    def _layers(self, k: int, h0: Tensor, context: LayerContext, h: Tensor) -> Tensor:
        return self.mid_blocks(self._input(k, upcast(h), h0, context), context).to(h.dtype)

    def _add_and_norm(self, mid: Tensor, h0: Tensor) -> Tensor:
        return self.loop_norm(mid + h0 if self.config.loop_add_input else mid)

    def _gated(self, h: Tensor, *, closed: Tensor, loops: int) -> Tensor:
        """Return closed + gate * (h - closed). A gate of zero undoes the loops, at any S.

        Only a pass that loops trains the gate, so it is still zero when late loops begin.
        """
        if self.loop_gate is None:
            return h
        gate = upcast(self.loop_gate)
        if loops == 1:
            # ZeRO needs a gradient for every weight in every step, so this one is zero.
            gate = gate.detach() + 0 * gate
        return torch.lerp(closed, h, gate)

    def _input(self, k: int, h: Tensor, h0: Tensor, context: LayerContext) -> Tensor:
        """Return Hk-1, but for two variants: its mean with H0, and noise at masked positions."""
        if self.config.injection and k > 1:
            h = (h + h0) / 2
        if context.mask_noise is None:
            return h
        if self.training:
            return h + context.mask_noise * torch.randn_like(h)
        # In evaluation the noise depends on the loop and the position alone.
        noise = torch.randn(h.shape[1:], generator=torch.Generator().manual_seed(k))
        return h + context.mask_noise * noise.to(h)
