"""The shape of a network."""

from dataclasses import dataclass
from typing import Any, Literal

from .block_shape import KINDS, AttentionBias, BlockName, BlockShape, RopeScaling
from .sight import FULL, Pattern

CONDITIONING_WIDTH = 128


@dataclass(frozen=True)
class NetworkConfig:
    """Everything that decides the parameters and the function that they compute."""

    vocab: int
    layers: int
    width: int
    heads: int
    mlp_width: int
    block: BlockName = "dit"
    dropout: float = 0.0
    loop_start: int = 0
    loop_layers: int = 1
    pattern: Pattern = FULL
    time_conditioning: bool = False
    tie_embeddings: bool = False
    attention_bias: AttentionBias = False
    local_init: bool = False
    neighbour_init: bool = False
    unit_init: bool = False
    qk_norm: bool = False
    injection: bool = False
    loop_add_input: bool = False
    loop_norm: bool = False
    # Whether all that the loops add to the plain network is scaled by a share that starts at 0.
    loop_gate: bool = False
    mask_id: int | None = None
    mask_noise: bool = False
    length: int = 1024
    # All but "absolute" have rotary positions, too.
    positions: Literal["rotary", "learned", "sudoku", "absolute"] = "rotary"
    # Whether a position's token is predicted by the state before it, as in a causal network.
    shift_outputs: bool = False
    # With this id, a token sees only its own document. One begins at each such token that is shown.
    document_edge: int | None = None
    # Unset, these are `heads`, width / heads, and the epsilon of the block's kind.
    kv_heads: int | None = None
    head_width: int | None = None
    norm_eps: float | None = None
    rope_base: float = 10000.0
    rope_scaling: RopeScaling | None = None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "NetworkConfig":
        """The inverse of `dataclasses.asdict`."""
        fields: dict[str, Any] = stored | {"pattern": Pattern(**stored["pattern"])}
        if fields.get("rope_scaling"):
            fields["rope_scaling"] = tuple(fields["rope_scaling"])
        return cls(**fields)

    @property
    def causal(self) -> bool:
        """Such a network predicts the next token, and has no noise level to be modulated by."""
        return self.pattern.is_causal

    @property
    def loop_end(self) -> int:
        """The first layer of the tail."""
        return self.loop_start + self.loop_layers

    @property
    def block_shape(self) -> BlockShape:
        kind = KINDS[self.block]
        return BlockShape(
            kind=kind._replace(
                modulated=kind.modulated and not self.causal,
                norm_eps=self.norm_eps or kind.norm_eps,
            ),
            width=self.width,
            heads=self.heads,
            kv_heads=self.kv_heads or self.heads,
            head_width=self.head_width or self.width // self.heads,
            mlp_width=self.mlp_width,
            rope_base=self.rope_base,
            rope_scaling=self.rope_scaling,
            attention_bias=self.attention_bias,
            qk_norm=self.qk_norm,
        )

    @property
    def modulated(self) -> bool:
        return self.block_shape.kind.modulated

    @property
    def can_fold(self) -> bool:
        """Whether every gain, shift and gate is the same for all tokens."""
        return not (self.modulated and self.time_conditioning)

    @property
    def skips_unwanted(self) -> bool:
        """Whether the last block can leave out the positions that nobody reads.

        A looped block cannot, and a block modulated row by row would gain nothing.
        """
        return self.loop_end < self.layers and not self.time_conditioning

    def executions(self, loops: int) -> int:
        """Layers that a token passes through: n_head + S * n_mid + n_tail."""
        return self.layers + (loops - 1) * self.loop_layers
