"""What every block of one forward pass is given besides its input."""

from typing import NamedTuple

from torch import Tensor

from .cache import Cache
from .rotary import Rotation
from .sight import Sight


class BlockContext(NamedTuple):
    # The noise level as a vector [B or 1, L or 1, c], for a network that is conditioned on it.
    g: Tensor | None
    rotary: Rotation | None
    sight: Sight
    cache: Cache | None

    def of_rows(self, rows: Tensor) -> "BlockContext":
        def own(x: Tensor) -> Tensor:
            return x if len(x) == 1 else x[rows]

        mask = self.sight.mask
        return self._replace(
            g=None if self.g is None else own(self.g).expand(len(rows), -1, -1),
            rotary=None if self.rotary is None else Rotation(*map(own, self.rotary)),
            sight=self.sight._replace(mask=None if mask is None else mask[rows]),
        )
