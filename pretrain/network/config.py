"""The shape of a network. The network, its FLOPs, its memory and Muon all read this description.

A "block" is a stretch of tokens in block diffusion. Only in stored names, such as the field `block`
and the weights `blocks.3.mlp.up`, does it mean a transformer layer.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from torch import Tensor

LayerName = Literal["dit", "swiglu", "gpt2"]
# With "qkv", the attention's output has none.
AttentionBias = bool | Literal["qkv"]
# The factor, the turns below which a pair of channels is slowed by it and above which it is not,
# and the original length. The pairs between follow Llama 3's rule, or with "yarn" YaRN's.
RopeScaling = tuple[float, float, float, float] | tuple[float, float, float, float, Literal["yarn"]]
CONDITIONING_WIDTH = 128

# Where another package's module can go, and how its weights' stored names begin there.
Place = Literal["mlp", "attention", "layer", "loop", "input", "head"]
_PATHS: dict[Place, str] = {
    "mlp": "mlp.module.",
    "attention": "attention.module.",
    "layer": "module.",
    "loop": "loop_rule.module.",
    "input": "own_input.module.",
    "head": "own_head.module.",
}
PLACES = tuple(_PATHS)
_IN_EACH_LAYER = ("mlp", "attention", "layer")
# A weight is trained as the layers' matrices are, as the input table is, or at the plain rate.
WeightRole = Literal["matrix", "table", "other"]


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
class ForeignWeight:
    name: str
    shape: tuple[int, ...]
    role: WeightRole
    # The widths of the linear maps that it fuses, if there are several.
    outputs: tuple[int, ...] = ()

    @property
    def is_matrix(self) -> bool:
        return self.role == "matrix"

    @property
    def matrix(self) -> Matrix:
        """A weight of over two dimensions is a stack of matrices, such as one for each expert."""
        *stack, rows, inputs = self.shape
        return Matrix(self.name, inputs, self.outputs or (rows,) * math.prod(stack), has_bias=False)


@dataclass(frozen=True, kw_only=True)
class ForeignModule:
    """Another package's module, as a trial found it. Its costs are known without its code."""

    place: Place
    # "package.module:Class", and its keyword arguments as JSON.
    kind: str
    settings: str
    # What its `forward` names after the states.
    takes: tuple[str, ...]
    # The loops that it was tried in, if it is told which one it is in.
    loops: int = 1
    # Whether the padding of a row affects the other positions.
    reads_padding: bool = False
    weights: tuple[ForeignWeight, ...] = ()
    # One token's forward pass: its own matmuls, and our attention's for each key.
    flops: int = 0
    flops_a_key: int = 0
    # The matrices' elements that one token does not use.
    idle_parameters: int = 0
    # What float32 keeps for one token's backward pass.
    kept_bytes: int = 0
    # Some numbers from its output for fixed weights and states, which show a change of its code.
    witness: tuple[float, ...] = ()
    # Whether to build only its weights.
    without_code: bool = False

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "ForeignModule":
        weights = tuple(ForeignWeight(**_with_tuples(each)) for each in stored["weights"])
        return cls(**_with_tuples(stored | {"weights": weights}))

    @property
    def stored_weights(self) -> dict[str, ForeignWeight]:
        return {_PATHS[self.place] + weight.name: weight for weight in self.weights}

    @property
    def stored_matrices(self) -> dict[str, Matrix]:
        return {name: each.matrix for name, each in self.stored_weights.items() if each.is_matrix}

    def is_named_as(self, trained: "ForeignModule") -> bool:
        """The class may have gained settings since the weights were trained."""
        keeps_settings = json.loads(trained.settings).items() <= json.loads(self.settings).items()
        return self.kind == trained.kind and keeps_settings

    def computes_as(self, trained: "ForeignModule") -> bool:
        same = ("weights", "takes", "flops", "flops_a_key")
        is_alike = all(getattr(self, name) == getattr(trained, name) for name in same)
        rounding = 1e-3 * math.hypot(*trained.witness) + 1e-5
        return is_alike and math.dist(self.witness, trained.witness) <= rounding

    def __str__(self) -> str:
        return f"{self.kind} with {self.settings}"


def _with_tuples(stored: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(part) if isinstance(part, list) else part for key, part in stored.items()}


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
    modules: tuple[ForeignModule, ...] = ()

    def keeps(self, branch: str) -> bool:
        """Say whether the "attention" or the "mlp" is our own."""
        return not any(each.place in (branch, "layer") for each in self.modules)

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
    def _own_matrices(self) -> list[Matrix]:
        return [each for each in self.matrices if self.keeps(each.path.partition(".")[0])]

    @property
    def stored_matrices(self) -> dict[str, Matrix]:
        """The layer's matrices by their weights' names, with another package's in place of ours."""
        found = {f"{matrix.path}.weight": matrix for matrix in self._own_matrices}
        for module in self.modules:
            found |= module.stored_matrices
        return found

    @property
    def elements(self) -> int:
        return sum(matrix.elements for matrix in self.stored_matrices.values())

    @property
    def flops(self) -> int:
        """The forward pass of one token, without the attention's scores and their weighted sum."""
        own = 2 * sum(matrix.elements for matrix in self._own_matrices)
        return own + sum(module.flops for module in self.modules)

    @property
    def flops_a_key(self) -> int:
        """The cost of those two, for one query and one key."""
        own = 4 * self.heads * self.head_width * self.keeps("attention")
        return own + sum(module.flops_a_key for module in self.modules)


@dataclass(frozen=True)
class Pattern:
    """Under "blocks", a token sees its own block of `block_length` and all those before it.

    A causal network with a `draft_length` also predicts a block of that many masks after any token.
    """

    kind: Literal["full", "causal", "blocks"] = "full"
    block_length: int = 1
    draft_length: int = 0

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

    @property
    def most_halves(self) -> int:
        """A network that drafts has both in some steps only."""
        return 2 if self.draft_length else self.halves

    @property
    def noisy_length(self) -> int:
        """The length of a block in the noisy half."""
        return self.draft_length or self.block_length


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
    modules: tuple[ForeignModule, ...] = ()

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "NetworkConfig":
        """Build the config from what `dataclasses.asdict` gave."""
        modules = tuple(map(ForeignModule.of, stored.get("modules", ())))
        nested = {"pattern": Pattern(**stored["pattern"]), "modules": modules}
        return cls(**_with_tuples(stored | nested))

    def module(self, place: Place) -> ForeignModule | None:
        return next((each for each in self.modules if each.place == place), None)

    @property
    def has_state(self) -> bool:
        """Whether a call reads the hidden states of the call before it."""
        return any("previous" in each.takes for each in self.modules)

    @property
    def idle_parameters(self) -> int:
        """Count the parameters that one token does not use, such as the other experts'."""
        return sum(
            each.idle_parameters * (self.layers if each.place in _IN_EACH_LAYER else 1)
            for each in self.modules
        )

    def matrix_of(self, weight_name: str) -> Matrix | None:
        """Find the hidden matrix that has this stored name. Other weights give None."""
        matrices = self.layer_shape.stored_matrices
        for module in self.modules:
            matrices |= module.stored_matrices
        return matrices.get(within_layer(weight_name))

    def is_table(self, weight_name: str) -> bool:
        """Say whether this weight's rows are looked up."""
        found = (each.stored_weights.get(within_layer(weight_name)) for each in self.modules)
        is_ours = weight_name in ("embedding.weight", "positions.weight")
        return is_ours or any(weight and weight.role == "table" for weight in found)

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
            modules=tuple(each for each in self.modules if each.place in _IN_EACH_LAYER),
        )

    @property
    def modulated(self) -> bool:
        return self.layer_shape.kind.modulated

    @property
    def can_fold(self) -> bool:
        """Whether every gain, shift and gate is the same for all tokens, before our matrices."""
        return not self.modules and not (self.modulated and self.time_conditioning)

    @property
    def prunes_last_layer(self) -> bool:
        """Whether the last layer can leave out the positions that nobody reads.

        A looped layer cannot, and one that is modulated row by row would gain nothing. Another
        package's module is given whole rows.
        """
        return self.loop_end < self.layers and not self.time_conditioning and not self.modules

    @property
    def skips_last_clean_half(self) -> bool:
        """Whether nothing reads the last attention's output in a doubled row's clean half."""
        return not (self.shift_outputs or self.causal) and self.layer_shape.keeps("attention")

    def executions(self, loops: int) -> int:
        """Count the layers that a token passes through: n_head + S * n_mid + n_tail."""
        return self.layers + (loops - 1) * self.loop_layers


def within_layer(weight_name: str) -> str:
    """Return a stored name without the number of its layer."""
    return re.sub(r"^blocks\.\d+\.", "", weight_name)
