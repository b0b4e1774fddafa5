"""Llama, Qwen2 and Qwen3, in the layout of transformers. They differ only in their attention."""

import re
from typing import Any

from pydantic import BaseModel, PositiveFloat

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.backends import TokenizersBackend
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.importing.source import (
    Imported,
    Size,
    Source,
    causal_import,
    check_stated,
    check_supported,
)
from pretrain.importing.weights import (
    Pieces,
    count_layers,
    fitted_to,
    renamed,
    shape_of,
    stacked_shape,
    with_one_table,
)
from pretrain.network.config import CAUSAL, NetworkConfig, RopeScaling

FAMILIES = ("llama", "qwen2", "qwen3")
# These models take up to 131,072 tokens, and a sample or a scored row would fill them all.
USUAL_LENGTH = 2048

_NAMES: dict[str, str | None] = {
    r"embed_tokens\.weight": "embedding.weight",
    r"layers\.(\d+)\.input_layernorm\.weight": r"blocks.\1.attention_norm.weight",
    r"layers\.(\d+)\.self_attn\.([qkv]_proj)\.(weight|bias)": r"blocks.\1.attention.\2.\3",
    r"layers\.(\d+)\.self_attn\.o_proj\.(weight|bias)": r"blocks.\1.attention.out.\2",
    r"layers\.(\d+)\.self_attn\.q_norm\.weight": r"blocks.\1.attention.query_gain",
    r"layers\.(\d+)\.self_attn\.k_norm\.weight": r"blocks.\1.attention.key_gain",
    r"layers\.(\d+)\.post_attention_layernorm\.weight": r"blocks.\1.mlp_norm.weight",
    r"layers\.(\d+)\.mlp\.(gate_proj|up_proj)\.weight": r"blocks.\1.mlp.\2.weight",
    r"layers\.(\d+)\.mlp\.down_proj\.weight": r"blocks.\1.mlp.down.weight",
    r"norm\.weight": "final_norm.weight",
    r"lm_head\.weight": "output.weight",
    # Older files store what follows from the config.
    r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq": None,
}
# Each of our layers that is several of theirs, stacked.
_FUSED = {"qkv": ("q_proj", "k_proj", "v_proj"), "up": ("gate_proj", "up_proj")}
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "sliding_window": (None,),
    "rope_type": ("default", "llama3"),
    "partial_rotary_factor": (1.0, None),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "quantization_config": (None,),
    # The authors' own code may compute something else under the same names.
    "auto_map.AutoModel": (None,),
    "auto_map.AutoModelForCausalLM": (None,),
}


class _Stated(BaseModel):
    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size | None = None
    intermediate_size: Size
    vocab_size: Size
    max_position_embeddings: Size
    model_length: Size | None = None
    rms_norm_eps: PositiveFloat
    rope_theta: PositiveFloat
    attention_bias: bool = False
    tie_word_embeddings: bool


class _Llama3Scaling(BaseModel):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: Size


def read_llama(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    settings = _as_transformers_reads(settings)
    check_supported(settings, _SUPPORTED)
    stated = _Stated.model_validate(settings)
    length = stated.model_length or min(stated.max_position_embeddings, USUAL_LENGTH)
    if length > stated.max_position_embeddings:
        raise UserError(f"--length is over its {stated.max_position_embeddings:,} positions")

    stored = {name.removeprefix("model."): tensor for name, tensor in source.weights().items()}
    weights = renamed(stored, _NAMES)
    if stated.tie_word_embeddings:
        weights = with_one_table(weights)
    rows, width = shape_of(weights, "embedding.weight")
    head_width = stated.head_dim or stated.hidden_size // stated.num_attention_heads
    queries = shape_of(weights, "blocks.0.attention.q_proj.weight")[0]
    keys = shape_of(weights, "blocks.0.attention.k_proj.weight")[0]
    mlp_width = shape_of(weights, "blocks.0.mlp.down.weight")[1]
    check_stated(
        vocab_size=(stated.vocab_size, rows),
        hidden_size=(stated.hidden_size, width),
        num_hidden_layers=(stated.num_hidden_layers, count_layers(weights)),
        num_attention_heads=(stated.num_attention_heads, queries // max(head_width, 1)),
        num_key_value_heads=(stated.num_key_value_heads, keys // max(head_width, 1)),
        intermediate_size=(stated.intermediate_size, mlp_width),
    )

    vocabulary = source.vocabulary(tokenizer, rows=rows, for_chat=True)
    pieces = _fused(fitted_to(vocabulary, weights))
    family = settings["model_type"]
    network = NetworkConfig(
        vocab=stacked_shape(pieces["embedding.weight"])[0],
        layers=stated.num_hidden_layers,
        width=width,
        heads=stated.num_attention_heads,
        kv_heads=stated.num_key_value_heads,
        head_width=head_width,
        mlp_width=mlp_width,
        block="swiglu",
        pattern=CAUSAL,
        tie_embeddings=stated.tie_word_embeddings,
        attention_bias="qkv" if family == "qwen2" else stated.attention_bias,
        qk_norm=family == "qwen3",
        norm_eps=stated.rms_norm_eps,
        rope_base=stated.rope_theta,
        rope_scaling=_scaling(settings),
        mask_id=vocabulary.info.mask_id,
        length=length,
    )
    return causal_import(network, pieces, vocabulary, has_bos=_adds_bos(vocabulary))


def _adds_bos(vocabulary: Vocabulary) -> bool:
    """Llama's own tokenizers add BOS, and its models do much worse without it."""
    from tokenizers import Tokenizer

    if not isinstance(vocabulary.backend, TokenizersBackend):
        return vocabulary.info.bos_id is not None
    added = Tokenizer.from_buffer(vocabulary.backend.content).encode("").ids
    return bool(added[:1] == [vocabulary.info.bos_id])


def _as_transformers_reads(settings: dict[str, Any]) -> dict[str, Any]:
    """Flatten the config, with each family's defaults, and today's names for the rotary keys."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    try:
        read = AutoConfig.for_model(**settings).to_dict()
    except (StrictDataclassError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"transformers refuses its config: {' '.join(str(error).split())}"
        ) from None
    own_code = {f"auto_map.{key}": name for key, name in (read.get("auto_map") or {}).items()}
    return dict(read | read["rope_parameters"] | own_code)


def _scaling(settings: dict[str, Any]) -> RopeScaling | None:
    if settings["rope_type"] != "llama3":
        return None
    stated = _Llama3Scaling.model_validate(settings)
    if stated.low_freq_factor >= stated.high_freq_factor:
        raise UserError("its low_freq_factor is not under its high_freq_factor")
    return (
        stated.factor,
        stated.low_freq_factor,
        stated.high_freq_factor,
        float(stated.original_max_position_embeddings),
    )


def _fused(pieces: Pieces) -> Pieces:
    fused = {name: own for name, own in pieces.items() if "_proj." not in name}
    for ours, theirs in _FUSED.items():
        pattern = "|".join(theirs)
        for name in filter(re.compile(pattern).search, pieces):
            siblings = [re.sub(pattern, each, name) for each in theirs]
            if missing := [each for each in siblings if each not in pieces]:
                raise UserError(f"the tensor {missing[0]} is missing")
            fused[re.sub(pattern, ours, name)] = [pieces[each][0] for each in siblings]
    return fused
