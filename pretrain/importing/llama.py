"""Llama and its relatives, causal or not, as `formats/families.py` lists them."""

import re
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import BaseModel, PositiveFloat, TypeAdapter

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.backends import TokenizersBackend
from data_pipeline.vocabulary.loading import Vocabulary, describe
from pretrain.formats.families import FUSED, ROPE_KEYS, Family, translated
from pretrain.formats.record import Base
from pretrain.importing.source import (
    Imported,
    Size,
    Source,
    check_stated,
    check_supported,
    text_model_config,
)
from pretrain.importing.weights import (
    Pieces,
    Weights,
    count_layers,
    fitted_to,
    renamed,
    shape_of,
    stacked_shape,
    with_one_table,
)
from pretrain.network.config import CAUSAL, FULL, NetworkConfig, Pattern, RopeScaling
from pretrain.objectives.drafting import AutoregressiveDrafting

# These models take up to 131,072 tokens, and a sample or a scored row would fill them all.
USUAL_LENGTH = 2048

_SUPPORTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "mlp_bias": (False,),
    "use_sliding_window": (False,),
    "sliding_window": (None,),
    "partial_rotary_factor": (1.0, None),
    "truncate": (True,),
    "rope_interleaved": (False,),
    "quantization_config": (None,),
}
# A causal model's authors may compute something else under the same names, in their own code.
_SUPPORTED_IF_CAUSAL: dict[str, tuple[object, ...]] = {
    "is_causal": (True,),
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
    attention_bias: bool
    tie_word_embeddings: bool
    mask_token_id: int | None = None
    block_size: Size | None = None
    shift_outputs: bool = False


def read_llama(
    family: Family, source: Source, settings: dict[str, Any], tokenizer: str | None
) -> Imported:
    settings = _as_transformers_reads(family, settings)
    check_supported(settings, _SUPPORTED | {"rope_type": family.rope_types})
    check_supported(settings, {} if family.reads_masks else _SUPPORTED_IF_CAUSAL)
    stated = _Stated.model_validate(settings)
    positions = stated.max_position_embeddings
    if settings.get("llama_4_scaling_beta"):
        # From there on, the queries are scaled.
        positions = min(positions, settings["original_max_position_embeddings"])
    length = stated.model_length or min(positions, USUAL_LENGTH)
    if length > positions:
        raise UserError(f"--length is over its {positions:,} positions")
    pattern, objective = _method(family, stated)

    weights = _with_our_names(family, source.weights())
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

    vocabulary = _vocabulary(family, source, tokenizer, rows=rows)
    if family.reads_masks:
        vocabulary = _with_mask(vocabulary, stated.mask_token_id)
    pieces = _fused(fitted_to(vocabulary, weights, has_learned_mask=family.reads_masks))
    network = NetworkConfig(
        vocab=stacked_shape(pieces["embedding.weight"])[0],
        layers=stated.num_hidden_layers,
        width=width,
        heads=stated.num_attention_heads,
        kv_heads=stated.num_key_value_heads,
        head_width=head_width,
        mlp_width=mlp_width,
        block="swiglu",
        pattern=pattern,
        shift_outputs=family.shift_outputs or stated.shift_outputs,
        tie_embeddings=stated.tie_word_embeddings,
        attention_bias=family.biases[-1 if stated.attention_bias else 0],
        qk_norm=family.qk_norm,
        norm_eps=stated.rms_norm_eps,
        rope_base=stated.rope_theta,
        rope_scaling=_scaling(settings),
        mask_id=vocabulary.info.mask_id,
        length=length,
    )
    config = text_model_config(
        network,
        vocabulary,
        objective=objective,
        noise="none" if pattern.is_causal else "masked",
        is_framed=_adds_bos(vocabulary),
        base=Base(family=family.name),
    )
    return Imported(config, pieces, vocabulary)


def _method(family: Family, stated: _Stated) -> tuple[Pattern, dict[str, Any]]:
    """Return who sees whom, and the settings of the objective that scores such a model."""
    size = stated.block_size
    if not family.reads_masks:
        return CAUSAL, {"kind": "autoregressive"}
    if family.methods == ("full",):
        return FULL, {"kind": "masked_diffusion"}
    if "full" in family.methods and size is None:
        if "block_size" not in stated.model_fields_set:
            raise UserError(
                "its config does not say how it was trained; pass --method mdlm, or --block-length "
                "for BD3-LM, and --shift-outputs if it had right_shift_logits"
            )
        return FULL, {"kind": "masked_diffusion"}
    if size is None:
        raise UserError("its config has no block_size; pass --block-length")
    if "blocks" in family.methods:
        return Pattern("blocks", size), {"kind": "masked_diffusion", "block_length": size}
    objective = AutoregressiveDrafting(kind="autoregressive_drafting", draft_length=size)
    return objective.pattern, objective.model_dump()


def _with_our_names(family: Family, stored: Weights) -> Weights:
    # A model that was saved without its head has no prefix.
    names = {theirs.removeprefix("model."): ours for ours, theirs in family.names.items()}
    rules = {re.escape(name): translated(name.removeprefix("model."), names) for name in stored}
    # Older files store what follows from the config.
    return renamed(
        stored, {r".*rotary_emb\.inv_freq": None} | {k: v for k, v in rules.items() if v}
    )


def _vocabulary(family: Family, source: Source, chosen: str | None, *, rows: int) -> Vocabulary:
    """Dream has Qwen's tokenizer, but only in the older form of two files."""
    is_old = not (chosen or source.file("tokenizer.json")) and source.file("merges.txt")
    if not (is_old and family.base.startswith("qwen")):
        return source.vocabulary(chosen, rows=rows, for_chat=True)
    from transformers import Qwen2Tokenizer

    with TemporaryDirectory() as folder:
        Qwen2Tokenizer.from_pretrained(source.name).save_pretrained(folder)
        return source.vocabulary(folder, rows=rows, for_chat=True)


def _with_mask(vocabulary: Vocabulary, mask_id: int | None) -> Vocabulary:
    """Give the mask's role to the token that the model's config names."""
    if mask_id in (None, vocabulary.info.mask_id):
        return vocabulary
    spellings = {index: piece for piece, index in vocabulary.backend.special.items()}
    roles = {**vocabulary.special_tokens, "mask_token": spellings.get(mask_id or 0)}
    info = describe(vocabulary.backend, dict(roles)).info
    if info.mask_id != mask_id:
        raise UserError(f"its mask_token_id = {mask_id} is no spare special token of its tokenizer")
    return replace(vocabulary, info=info)


def _adds_bos(vocabulary: Vocabulary) -> bool:
    """Llama's own tokenizers add BOS, and its models do much worse without it."""
    from tokenizers import Tokenizer

    if not isinstance(vocabulary.backend, TokenizersBackend):
        return vocabulary.info.bos_id is not None
    added = Tokenizer.from_buffer(vocabulary.backend.content).encode("").ids
    return bool(added[:1] == [vocabulary.info.bos_id])


def _as_transformers_reads(family: Family, settings: dict[str, Any]) -> dict[str, Any]:
    """Flatten the config, with each family's defaults, and today's names for the rotary keys."""
    from huggingface_hub.errors import StrictDataclassError
    from transformers import AutoConfig

    for key, value in family.constants.items():
        check_supported({key: settings.get(key)}, {key: (value,)})
    settings = settings | {llamas: settings.get(own) for llamas, own in family.keys.items()}
    settings["attention_bias"] = settings.get("attention_bias") or False
    try:
        read = AutoConfig.for_model(**settings | {"model_type": family.base}).to_dict()
    except (StrictDataclassError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UserError(
            f"transformers refuses its config: {' '.join(str(error).split())}"
        ) from None
    own_code = {f"auto_map.{key}": name for key, name in (read.get("auto_map") or {}).items()}
    return dict(read | read["rope_parameters"] | own_code)


def _scaling(settings: dict[str, Any]) -> RopeScaling | None:
    kind = settings["rope_type"]
    if kind == "default":
        return None
    keys = ROPE_KEYS[kind]
    given = {key: ({"beta_slow": 1, "beta_fast": 32} | settings).get(key) for key in keys}
    factor, few, many, length = (
        TypeAdapter(dict[str, PositiveFloat]).validate_python(given).values()
    )
    if few >= many:
        raise UserError(f"its {keys[1]} is not under its {keys[2]}")
    if kind == "llama3":
        return factor, few, many, length
    has_equal_scales = (settings.get("mscale") or "unset") == settings.get("mscale_all_dim")
    stated = settings.get("attention_factor")
    if not (stated == 1 or (stated is None and (has_equal_scales or factor <= 1))):
        raise UserError("it has rope_type = yarn with an attention factor, and only 1 is supported")
    return factor, few, many, length, "yarn"


def _fused(pieces: Pieces) -> Pieces:
    fused = {name: own for name, own in pieces.items() if "_proj." not in name}
    for ours, theirs in FUSED.items():
        pattern = "|".join(theirs)
        for name in filter(re.compile(pattern).search, pieces):
            siblings = [re.sub(pattern, each, name) for each in theirs]
            if missing := [each for each in siblings if each not in pieces]:
                raise UserError(f"the tensor {missing[0]} is missing")
            fused[re.sub(pattern, ours, name)] = [pieces[each][0] for each in siblings]
    return fused
