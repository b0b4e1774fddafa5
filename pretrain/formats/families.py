"""Others' layouts of a Llama-like network. One table serves `import`, `export` and `plan`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from pretrain.network.config import AttentionBias, NetworkConfig

Method = Literal["causal", "drafting", "full", "blocks"]

# From our names for the tensors, where {} is a layer's number, to Llama's. The last part of a name,
# such as "weight", is left out where both have it.
_LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.{}.attention.q_proj": "model.layers.{}.self_attn.q_proj",
    "blocks.{}.attention.k_proj": "model.layers.{}.self_attn.k_proj",
    "blocks.{}.attention.v_proj": "model.layers.{}.self_attn.v_proj",
    "blocks.{}.attention.out": "model.layers.{}.self_attn.o_proj",
    "blocks.{}.attention.query_gain": "model.layers.{}.self_attn.q_norm.weight",
    "blocks.{}.attention.key_gain": "model.layers.{}.self_attn.k_norm.weight",
    "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.mlp.gate_proj": "model.layers.{}.mlp.gate_proj",
    "blocks.{}.mlp.up_proj": "model.layers.{}.mlp.up_proj",
    "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "final_norm": "model.norm",
    "output": "lm_head",
}
_NEMOTRON_NAMES = {
    ours: theirs.replace("model.", "encoder.").replace("lm_head", "diffusion_head")
    for ours, theirs in _LLAMA_NAMES.items()
}
_LLADA_NAMES = {
    "embedding": "model.transformer.wte",
    "blocks.{}.attention_norm": "model.transformer.blocks.{}.attn_norm",
    "blocks.{}.attention.q_proj": "model.transformer.blocks.{}.q_proj",
    "blocks.{}.attention.k_proj": "model.transformer.blocks.{}.k_proj",
    "blocks.{}.attention.v_proj": "model.transformer.blocks.{}.v_proj",
    "blocks.{}.attention.out": "model.transformer.blocks.{}.attn_out",
    "blocks.{}.mlp_norm": "model.transformer.blocks.{}.ff_norm",
    "blocks.{}.mlp.gate_proj": "model.transformer.blocks.{}.ff_proj",
    "blocks.{}.mlp.up_proj": "model.transformer.blocks.{}.up_proj",
    "blocks.{}.mlp.down": "model.transformer.blocks.{}.ff_out",
    "final_norm": "model.transformer.ln_f",
    "output": "model.transformer.ff_out",
}
# Each of our matrices that is several of theirs, stacked.
FUSED = {"qkv": ("q_proj", "k_proj", "v_proj"), "up": ("gate_proj", "up_proj")}

# The keys for the numbers of a `RopeScaling`.
ROPE_KEYS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "beta_slow", "beta_fast", "original_max_position_embeddings"),
}
# From Llama's keys in a config to LLaDA's.
_LLADA_KEYS = {
    "hidden_size": "d_model",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "mlp_hidden_size",
    "vocab_size": "embedding_size",
    "max_position_embeddings": "max_sequence_length",
    "tie_word_embeddings": "weight_tying",
    "attention_bias": "include_qkv_bias",
    "rms_norm_eps": "rms_norm_eps",
}
# LLaDA's code is OLMo's, which these settings make a Llama.
_LLADA_CONSTANTS = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "rope": True,
    "alibi": False,
    "attention_layer_norm": False,
    "include_bias": False,
    "input_emb_norm": False,
    "scale_logits": False,
}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    methods: tuple[Method, ...]
    # The family of transformers whose defaults its config has.
    base: str = "llama"
    # The attention's biases that it can have, from fewest to most.
    biases: tuple[AttentionBias, ...] = (False, True)
    qk_norm: bool = False
    shift_outputs: bool = False
    has_head_width: bool = True
    rope_types: tuple[str, ...] = ("default", "llama3", "yarn")
    can_tie: bool = True
    names: Mapping[str, str] = field(default_factory=lambda: _LLAMA_NAMES)
    keys: Mapping[str, str] = field(default_factory=dict)
    # Settings that its config must have, and others that its code reads and that change no logit.
    constants: Mapping[str, object] = field(default_factory=dict)
    extras: Mapping[str, object] = field(default_factory=dict)
    # The hub's model whose code runs this layout, and the name that its two files share.
    code: tuple[str, str] | None = None

    @property
    def name(self) -> str:
        return self.model_type.lower().partition("_")[0]

    @property
    def reads_masks(self) -> bool:
        return "causal" not in self.methods

    @property
    def config_class(self) -> str:
        return re.sub("(Model|ForCausalLM).*", "Config", self.architecture)

    def bias_for(self, own: AttentionBias) -> AttentionBias | None:
        """Return its fewest biases that include the network's own. The others are then zero."""
        order = (False, "qkv", True)
        return next((each for each in self.biases if order.index(each) >= order.index(own)), None)

    def obstacles(self, network: NetworkConfig, loops: int) -> list[str]:
        """Return what a recipe must change for its network to be written exactly."""
        shape = network.layer_shape
        lacks_biases = self.bias_for(network.attention_bias) is None
        loses_biases = lacks_biases and not self.biases[-1]
        has_own_head_width = shape.heads * shape.head_width != shape.width
        needs: list[tuple[bool, str, object]] = [
            (network.block != "swiglu", "model.block", "swiglu"),
            (network.positions != "rotary", "model.positions", "rotary"),
            (network.time_conditioning, "model.time_conditioning", False),
            (network.qk_norm != self.qk_norm, "model.qk_norm", self.qk_norm),
            (lacks_biases, "model.attention_bias", self.biases[-1]),
            (loses_biases and network.local_init, "model.local_init", False),
            (loses_biases and network.neighbour_init, "model.neighbour_init", False),
            (
                network.shift_outputs != self.shift_outputs,
                "model.shift_outputs",
                self.shift_outputs,
            ),
            (has_own_head_width and not self.has_head_width, "model.head_width", None),
            (rope_type(network) not in self.rope_types, "model.rope_scaling", None),
            (network.document_edge is not None, "data.within_documents", False),
            (loops > 1, "loop.max", 1),
            (network.loop_add_input, "loop.add_input", False),
            (network.loop_norm, "loop.norm", False),
            (network.loop_gate, "loop.gate", False),
            (network.mask_noise, "loop.mask_noise", False),
            *((True, f"modules.{each.place}", None) for each in network.modules),
        ]
        return [
            f"no {key}" if value is None else f"--set {key}={value}".lower()
            for is_needed, key, value in needs
            if is_needed
        ]


# A network that drafts is a causal one too. Among a method's families, the usual ones come first.
_CAUSAL: tuple[Method, ...] = ("causal", "drafting")
_CAUSAL_FAMILIES = (
    Family(model_type="llama", architecture="LlamaForCausalLM", methods=_CAUSAL),
    Family(
        model_type="qwen2",
        architecture="Qwen2ForCausalLM",
        methods=_CAUSAL,
        base="qwen2",
        biases=("qkv",),
        has_head_width=False,
    ),
    Family(
        model_type="qwen3",
        architecture="Qwen3ForCausalLM",
        methods=_CAUSAL,
        base="qwen3",
        qk_norm=True,
    ),
)
_FAMILIES = (
    *_CAUSAL_FAMILIES,
    Family(
        model_type="nemotron_labs_diffusion",
        architecture="NemotronLabsDiffusionModel",
        methods=("drafting",),
        base="ministral3",
        biases=(False,),
        can_tie=False,
        names=_NEMOTRON_NAMES,
        code=("nvidia/Nemotron-Labs-Diffusion-8B", "nemotron_labs_diffusion"),
    ),
    Family(
        model_type="llada",
        architecture="LLaDAModelLM",
        methods=("full",),
        biases=(False, "qkv"),
        has_head_width=False,
        rope_types=("default",),
        names=_LLADA_NAMES,
        keys=_LLADA_KEYS,
        constants=_LLADA_CONSTANTS,
        extras={"attention_dropout": 0.0, "residual_dropout": 0.0, "embedding_dropout": 0.0},
        code=("GSAI-ML/LLaDA-8B-Base", "llada"),
    ),
    Family(
        model_type="Dream",
        architecture="DreamModel",
        methods=("full",),
        base="qwen2",
        biases=("qkv",),
        shift_outputs=True,
        has_head_width=False,
        code=("Dream-org/Dream-v0-Base-7B", "dream"),
    ),
    Family(
        model_type="sdar",
        architecture="SDARForCausalLM",
        methods=("blocks",),
        base="qwen3",
        qk_norm=True,
        extras={"fuse_cross_entropy": False},
        code=("JetLM/SDAR-4B-Chat", "sdar"),
    ),
    # dllm's models are the causal ones under another attention mask.
    *(
        replace(
            family,
            model_type=f"a2d-{family.name}",
            architecture=f"A2D{family.name.title()}LMHeadModel",
            methods=("full", "blocks"),
        )
        for family in _CAUSAL_FAMILIES
    ),
)
FAMILIES = {family.name: family for family in _FAMILIES}


def method_of(network: NetworkConfig) -> Method:
    return "drafting" if network.pattern.draft_length else network.pattern.kind


def rope_type(network: NetworkConfig) -> str:
    if network.rope_scaling is None:
        return "default"
    return "yarn" if "yarn" in network.rope_scaling else "llama3"


def translated(name: str, names: Mapping[str, str]) -> str | None:
    """Return a tensor's name on the other side of a table, or None if it has no place there."""
    for own, other in names.items():
        pattern = re.escape(own).replace(r"\{\}", r"(\d+)")
        if found := re.fullmatch(rf"{pattern}(\.weight|\.bias|)", name):
            *layer, ending = found.groups()
            return other.format(*layer) + ending
    return None
