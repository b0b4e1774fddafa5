"""What every block of one forward pass is given besides its input."""

from typing import NamedTuple

from torch import Tensor

from .cache import Cache
from .rotary import Rotation


class BlockContext(NamedTuple):
    # The noise level as a vector [B or 1, 1, c], for a network that is conditioned on it.
    g: Tensor | None
    rotary: Rotation | None
    # [B, L], false at padding. None where every position is attended.
    attended: Tensor | None
    cache: Cache | None
    # [B], for a causal network: the positions of padding before each row's first token.
    left_padding: Tensor | None = None

    def of_rows(self, rows: Tensor) -> "BlockContext":
        """For some rows of the batch. `g` must have one row for each."""
        return self._replace(
            g=None if self.g is None else self.g[rows],
            attended=None if self.attended is None else self.attended[rows],
        )
