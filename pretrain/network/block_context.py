"""What every block of one forward pass is given besides its input."""

from typing import NamedTuple

from torch import Tensor

from .cache import Cache
from .doubled_row import DoubledSight
from .rotary import Rotation
from .sight import Sight


class BlockContext(NamedTuple):
    # The noise level as a vector [B or 1, L or 1, c], for a network that is conditioned on it.
    g: Tensor | None
    rotary: Rotation | None
    sight: Sight | DoubledSight
    cache: Cache | None
    # The loop alone reads these two: each position's text [B, L], which is 0 at padding, and the
    # deviation [B, L, 1] of the noise that `loop.mask_noise` adds.
    segments: Tensor | None = None
    mask_noise: Tensor | None = None

    def for_last_block(self) -> "BlockContext":
        """Nothing reads a clean half's output there."""
        if isinstance(self.sight, Sight):
            return self
        return self._replace(sight=self.sight._replace(noisy_only=True))

    def of_rows(self, rows: Tensor) -> "BlockContext":
        def own(x: Tensor) -> Tensor:
            return x if len(x) == 1 else x[rows]

        assert isinstance(self.sight, Sight)
        mask = self.sight.mask
        return self._replace(
            g=None if self.g is None else own(self.g).expand(len(rows), -1, -1),
            rotary=None if self.rotary is None else Rotation(*map(own, self.rotary)),
            sight=self.sight._replace(mask=None if mask is None else mask[rows]),
            segments=None if self.segments is None else own(self.segments),
            mask_noise=None if self.mask_noise is None else own(self.mask_noise),
        )
