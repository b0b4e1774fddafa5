"""LoopMDM's adaptive stopping: a sequence stops looping once |Hk - Hk-1| / |Hk| < tolerance."""

import torch
from torch import Tensor


class AdaptiveStop:
    """After a forward pass, `loops` [B] and `states` [B, L, d] hold each sequence's S and HS."""

    loops: Tensor
    states: Tensor

    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance

    def rows_still_moving(
        self, k: int, before: Tensor, after: Tensor, segments: Tensor | None
    ) -> Tensor:
        """Records loop k of the sequences that took it, and gives the rows that go on."""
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
    """The norm [B] of each sequence's states, without those at padding."""
    if segments is not None:
        h = torch.where(segments[..., None] != 0, h, 0)
    return h.flatten(1).norm(dim=1)
