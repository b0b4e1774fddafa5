"""The shape of a network. The network, its FLOPs, its memory and Muon all read this description.

A "block" is a stretch of tokens in block diffusion. Only in stored names, such as the field `block`
and the weights `blocks.3.mlp.up`, does it mean a transformer layer.
"""

import json
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

LayerName = Literal["dit", "swiglu", "gpt2"]
# With "qkv", the attention's output has none.
AttentionBias = bool | Literal["qkv"]
# Llama 3's: factor, low_freq_factor, high_freq_factor and original_max_position_embeddings.
RopeScaling = tuple[float, float, float, float]
CONDITIONING_WIDTH = 128


class LayerKind(NamedTuple):
    """`modulated` layers are shifted, scaled and gated by the noise level (adaLN)."""

    norm: Literal["layer", "rms"]
    norm_eps: float
    mlp: Literal["gelu", "swiglu"]
    norm_bias: bool = False
    mlp_bias: bool = False
    modulated: bool = False
    # Whether the vocabulary head that follows such layers has a bias.
    head_bias: bool = False

    def usual_mlp_width(self, width: int) -> int:
        """Three SwiGLU matrices of 8d/3 cost what two of 4d do."""
        return 8 * -(-width // 3) if self.mlp == "swiglu" else 4 * width


LAYER_KINDS: dict[LayerName, LayerKind] = {
    "dit": LayerKind("layer", 1e-5, "gelu", mlp_bias=True, modulated=True, head_bias=True),
    "swiglu": LayerKind("rms", 1e-6, "swiglu"),
    "gpt2": LayerKind("layer", 1e-5, "gelu", norm_bias=True, mlp_bias=True),
}


class Matrix(NamedTuple):
    """A linear module at `path` in its layer. It fuses one linear map for each of the `outputs`."""

    path: str
    inputs: int
    outputs: tuple[int, ...]
    has_bias: bool

    @property
    def elements(self) -> int:
        return self.inputs * sum(self.outputs)


class Matrices(NamedTuple):
    qkv: Matrix
    out: Matrix
    up: Matrix
    down: Matrix


@dataclass(frozen=True, kw_only=True)
class ForeignMlp:
    """Another package's MLP, as a trial found it. Its costs are known without its code."""

    # "package.module:Class", and its keyword arguments as JSON.
    kind: str
    settings: str
    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    # For one token: a third of a training pass's FLOPs, and what float32 keeps for its second half.
    flops: int
    kept_bytes: int
    # Whether to build only its weights.
    without_code: bool = False

    @property
    def matrices(self) -> dict[str, Matrix]:
        """A weight of over two dimensions is a stack of matrices, such as one for each expert."""
        found = {}
        for name, shape in self.shapes:
            if len(shape) > 1:
                *stack, outputs, inputs = shape
                path = f"mlp.module.{name}"
                found[path] = Matrix(path, inputs, (outputs,) * math.prod(stack), has_bias=False)
        return found

    def fits(self, trained: "ForeignMlp") -> bool:
        """Say whether trained weights can go on in this MLP, which may have gained settings."""
        keeps_settings = json.loads(trained.settings).items() <= json.loads(self.settings).items()
        is_same_size = self.shapes == trained.shapes and self.flops == trained.flops
        return self.kind == trained.kind and keeps_settings and is_same_size

    def __str__(self) -> str:
        return f"{self.kind} with {self.settings}, at {self.flops:,} FLOPs a token"

    @property
    def idle_parameters(self) -> int:
        """Count the matrices' elements that one token does not use."""
        return max(0, sum(each.elements for each in self.matrices.values()) - self.flops // 2)


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    kind: LayerKind
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    rope_base: float
    rope_scaling: RopeScaling | None
    attention_bias: AttentionBias
    qk_norm: bool
    mlp: ForeignMlp | None = None

    @property
    def matrices(self) -> Matrices:
        queries = self.heads * self.head_width
        keys = self.kv_heads * self.head_width
        branches = (self.mlp_width,) * (2 if self.kind.mlp == "swiglu" else 1)
        has_qkv_bias = self.attention_bias is not False
        return Matrices(
            qkv=Matrix("attention.qkv", self.width, (queries, keys, keys), has_qkv_bias),
            out=Matrix("attention.out", queries, (self.width,), self.attention_bias is True),
            up=Matrix("mlp.up", self.width, branches, self.kind.mlp_bias),
            down=Matrix("mlp.down", self.mlp_width, (self.width,), self.kind.mlp_bias),
        )

    @property
    def stored_matrices(self) -> dict[str, Matrix]:
        """The layer's matrices by their weights' names, with any other MLP's in place of ours."""
        own = self.matrices
        if self.mlp is None:
            return {f"{matrix.path}.weight": matrix for matrix in own}
        attention = {f"{matrix.path}.weight": matrix for matrix in (own.qkv, own.out)}
        return attention | self.mlp.matrices

    @property
    def elements(self) -> int:
        return sum(matrix.elements for matrix in self.stored_matrices.values())

    @property
    def flops(self) -> int:
        """The forward pass of one token through the matrices."""
        if self.mlp is None:
            return 2 * self.elements
        return 2 * (self.matrices.qkv.elements + self.matrices.out.elements) + self.mlp.flops

    def matrix_of(self, weight_name: str) -> Matrix | None:
        """Find the matrix that has this stored name. Other weights give None."""
        *_, within_layer = weight_name.split(".", 2)
        return self.stored_matrices.get(within_layer)


@dataclass(frozen=True)
class Pattern:
    """Under "blocks", a token sees its own block of `block_length` and all those before it."""

    kind: Literal["full", "causal", "blocks"] = "full"
    block_length: int = 1

    def __post_init__(self) -> None:
        if self.block_length < 1 or (self.block_length > 1 and self.kind != "blocks"):
            raise ValueError("block_length must be at least 1, and is for the kind blocks")

    @property
    def is_causal(self) -> bool:
        return self.kind == "causal"

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        """Say whether each query sees each key. Both are positions, and broadcast."""
        is_not_later = key // self.block_length <= query // self.block_length
        return is_not_later | (self.kind == "full")

    @property
    def halves(self) -> int:
        """A training row has two halves in block diffusion, the noisy and the clean one."""
        return 2 if self.kind == "blocks" else 1


FULL = Pattern("full")
CAUSAL = Pattern("causal")


@dataclass(frozen=True)
class NetworkConfig:
    """Everything that decides the parameters and the function that they compute."""

    vocab: int
    layers: int
    width: int
    heads: int
    mlp_width: int
    block: LayerName = "dit"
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
    # With this id, a token sees only its own document. One begins at each such token unless masked.
    document_edge: int | None = None
    # Unset, these are `heads`, width / heads, and the epsilon of the layer's kind.
    kv_heads: int | None = None
    head_width: int | None = None
    norm_eps: float | None = None
    rope_base: float = 10000.0
    rope_scaling: RopeScaling | None = None
    mlp: ForeignMlp | None = None

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "NetworkConfig":
        """Build the config from what `dataclasses.asdict` gave."""
        fields: dict[str, Any] = stored | {"pattern": Pattern(**stored["pattern"])}
        if fields.get("rope_scaling"):
            fields["rope_scaling"] = tuple(fields["rope_scaling"])
        if mlp := fields.get("mlp"):
            shapes = tuple((name, tuple(shape)) for name, shape in mlp["shapes"])
            fields["mlp"] = ForeignMlp(**mlp | {"shapes": shapes})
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
    def layer_shape(self) -> LayerShape:
        kind = LAYER_KINDS[self.block]
        return LayerShape(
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
            mlp=self.mlp,
        )

    @property
    def modulated(self) -> bool:
        return self.layer_shape.kind.modulated

    @property
    def can_fold(self) -> bool:
        """Whether every gain, shift and gate is the same for all tokens, before our matrices."""
        return self.mlp is None and not (self.modulated and self.time_conditioning)

    @property
    def prunes_last_layer(self) -> bool:
        """Whether the last layer can leave out the positions that nobody reads.

        A looped layer cannot, and one that is modulated row by row would gain nothing.
        """
        return self.loop_end < self.layers and not self.time_conditioning

    def executions(self, loops: int) -> int:
        """Count the layers that a token passes through: n_head + S * n_mid + n_tail."""
        return self.layers + (loops - 1) * self.loop_layers
