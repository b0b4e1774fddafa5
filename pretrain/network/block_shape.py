"""What a block is. The network, its FLOPs, its memory and Muon all read this one description."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

BlockName = Literal["dit", "swiglu", "gpt2"]
# With "qkv", the attention's output has none.
AttentionBias = bool | Literal["qkv"]
# Llama 3's: factor, low_freq_factor, high_freq_factor and original_max_position_embeddings.
RopeScaling = tuple[float, float, float, float]


class BlockKind(NamedTuple):
    """`modulated` blocks are shifted, scaled and gated by the noise level (adaLN)."""

    norm: Literal["layer", "rms"]
    norm_eps: float
    mlp: Literal["gelu", "swiglu"]
    norm_bias: bool = False
    mlp_bias: bool = False
    modulated: bool = False
    # Whether the vocabulary head that follows such blocks has a bias.
    head_bias: bool = False

    def usual_mlp_width(self, width: int) -> int:
        """Three SwiGLU matrices of 8d/3 cost what two of 4d do."""
        return 8 * -(-width // 3) if self.mlp == "swiglu" else 4 * width


KINDS: dict[BlockName, BlockKind] = {
    "dit": BlockKind("layer", 1e-5, "gelu", mlp_bias=True, modulated=True, head_bias=True),
    "swiglu": BlockKind("rms", 1e-6, "swiglu"),
    "gpt2": BlockKind("layer", 1e-5, "gelu", norm_bias=True, mlp_bias=True),
}


class Matrix(NamedTuple):
    """A layer at `path` in its block. It fuses one linear map for each of the `outputs`."""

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
class BlockShape:
    kind: BlockKind
    width: int
    heads: int
    kv_heads: int
    head_width: int
    mlp_width: int
    rope_base: float
    rope_scaling: RopeScaling | None
    attention_bias: AttentionBias
    qk_norm: bool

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
    def elements(self) -> int:
        return sum(matrix.elements for matrix in self.matrices)

    def matrix_of(self, weight_name: str) -> Matrix | None:
        """For the stored name of any of the network's weights."""
        return next((m for m in self.matrices if weight_name.endswith(f".{m.path}.weight")), None)
