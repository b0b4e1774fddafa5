"""The shape of a network."""

from dataclasses import dataclass
from typing import Literal

CONDITIONING_WIDTH = 128


@dataclass(frozen=True)
class NetworkConfig:
    """Everything that decides the parameters and the function that they compute."""

    vocab: int
    layers: int
    width: int
    heads: int
    mlp_width: int
    block: Literal["dit", "swiglu", "gpt2"] = "dit"
    dropout: float = 0.0
    loop_start: int = 0
    loop_layers: int = 1
    causal: bool = False
    time_conditioning: bool = False
    tie_embeddings: bool = False
    attention_bias: bool = False
    local_init: bool = False
    neighbour_init: bool = False
    unit_init: bool = False
    qk_norm: bool = False
    injection: bool = False
    mask_id: int | None = None
    mask_noise: bool = False
    length: int = 1024
    # All but "absolute" have rotary positions, too.
    positions: Literal["rotary", "learned", "sudoku", "absolute"] = "rotary"
    # Whether a position's token is predicted by the state before it, as in a causal network.
    shift_outputs: bool = False

    @property
    def modulated(self) -> bool:
        """Whether blocks are shifted, scaled and gated by the noise level (adaLN)."""
        return self.block == "dit" and not self.causal

    @property
    def can_fold(self) -> bool:
        """Whether every gain, shift and gate is the same for all tokens."""
        return not (self.modulated and self.time_conditioning)

    @property
    def skips_unwanted(self) -> bool:
        """Whether the last block can leave out the positions that nobody reads.

        A looped block cannot, and a block modulated row by row would gain nothing.
        """
        return self.loop_start + self.loop_layers < self.layers and not self.time_conditioning

    @property
    def block_matrices(self) -> list[tuple[int, int]]:
        """The shapes of one block's linear maps, with fused ones apart and the short side first."""
        attention = [(self.width, self.width)] * 4
        mlp = (min(self.width, self.mlp_width), max(self.width, self.mlp_width))
        return attention + [mlp] * (3 if self.block == "swiglu" else 2)

    def executions(self, loops: int) -> int:
        """Layers that a token passes through: n_head + S * n_mid + n_tail."""
        return self.layers + (loops - 1) * self.loop_layers
