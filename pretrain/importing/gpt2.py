"""GPT-2, in the layout of transformers."""

import re
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from pretrain.importing.source import (
    Imported,
    Size,
    Source,
    check_stated,
    check_supported,
    text_model_config,
)
from pretrain.importing.weights import (
    count_layers,
    fitted_to,
    renamed,
    shape_of,
    stacked_shape,
    with_one_table,
)
from pretrain.network.config import CAUSAL, NetworkConfig

_NAMES: dict[str, str | None] = {
    r"wte\.weight": "embedding.weight",
    r"wpe\.weight": "positions.weight",
    r"h\.(\d+)\.ln_1\.(weight|bias)": r"blocks.\1.attention_norm.\2",
    r"h\.(\d+)\.attn\.c_attn\.(weight|bias)": r"blocks.\1.attention.qkv.\2",
    r"h\.(\d+)\.attn\.c_proj\.(weight|bias)": r"blocks.\1.attention.out.\2",
    r"h\.(\d+)\.ln_2\.(weight|bias)": r"blocks.\1.mlp_norm.\2",
    r"h\.(\d+)\.mlp\.c_fc\.(weight|bias)": r"blocks.\1.mlp.up.\2",
    r"h\.(\d+)\.mlp\.c_proj\.(weight|bias)": r"blocks.\1.mlp.down.\2",
    r"ln_f\.(weight|bias)": r"final_norm.\1",
    r"lm_head\.weight": "output.weight",
    # The causal mask, which older files store.
    r"h\.\d+\.attn\.(bias|masked_bias)": None,
}
# Our network computes what these settings give. The activations are three spellings of one.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
}


class _Stated(BaseModel):
    """The tensors do not show the number of heads, so that has transformers' default."""

    n_head: Size = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_head"))
    n_layer: Size | None = None
    n_embd: Size | None = None
    n_inner: Size | None = None
    n_positions: Size | None = None
    vocab_size: Size | None = None
    tie_word_embeddings: bool = True


def read_gpt2(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    stated = _Stated.model_validate(settings)
    check_supported(settings, _SUPPORTED)
    stored = {
        name.removeprefix("model.").removeprefix("transformer."): tensor
        for name, tensor in source.weights().items()
    }
    weights = renamed(stored, _NAMES)
    for name in weights:
        # GPT-2 keeps each matrix as [inputs, outputs].
        if re.fullmatch(r"blocks\.\d+\.(attention|mlp)\.\w+\.weight", name):
            weights[name] = weights[name].T
    if stated.tie_word_embeddings:
        weights = with_one_table(weights)
    rows, width = shape_of(weights, "embedding.weight")
    layers = count_layers(weights)
    mlp_width = shape_of(weights, "blocks.0.mlp.up.weight")[0]
    length = shape_of(weights, "positions.weight")[0]
    check_stated(
        n_layer=(stated.n_layer, layers),
        n_embd=(stated.n_embd, width),
        n_inner=(stated.n_inner, mlp_width),
        n_positions=(stated.n_positions, length),
        vocab_size=(stated.vocab_size, rows),
    )

    vocabulary = source.vocabulary(tokenizer, rows=rows)
    pieces = fitted_to(vocabulary, weights)
    network = NetworkConfig(
        vocab=stacked_shape(pieces["embedding.weight"])[0],
        layers=layers,
        width=width,
        heads=stated.n_head,
        mlp_width=mlp_width,
        block="gpt2",
        pattern=CAUSAL,
        tie_embeddings=stated.tie_word_embeddings,
        attention_bias=True,
        mask_id=vocabulary.info.mask_id,
        length=length,
        positions="absolute",
    )
    objective = {"kind": "autoregressive"}
    config = text_model_config(
        network, vocabulary, objective=objective, noise="none", is_framed=False
    )
    return Imported(config, pieces, vocabulary)
