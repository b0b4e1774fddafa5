"""GPT-2, in the layout of transformers."""

import re
from typing import Any

import torch
from pydantic import AliasChoices, BaseModel, Field

from data_pipeline.errors import UserError
from pretrain.importing.source import Imported, Size, Source, check_stated, text_model_config
from pretrain.importing.weights import count_blocks, renamed, shape_of, without_padding
from pretrain.network.config import NetworkConfig
from pretrain.network.sight import CAUSAL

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
    for key, values in _SUPPORTED.items():
        if settings.get(key, values[0]) not in values:
            raise UserError(f"it has {key} = {settings[key]}, and only {values[0]} is supported")
    stored = {
        name.removeprefix("model.").removeprefix("transformer."): tensor
        for name, tensor in source.weights().items()
    }
    weights = renamed(stored, _NAMES)
    for name in weights:
        # GPT-2 keeps each matrix as [inputs, outputs].
        if re.fullmatch(r"blocks\.\d+\.(attention|mlp)\.\w+\.weight", name):
            weights[name] = weights[name].T
    if stated.tie_word_embeddings and "output.weight" in weights:
        # safetensors keeps one name for a shared tensor, and it may be either.
        table = weights.pop("output.weight")
        if not torch.equal(weights.setdefault("embedding.weight", table), table):
            raise UserError(
                "its lm_head.weight is not its input table, though its config ties them; "
                "set tie_word_embeddings to false there if it was trained so"
            )
    rows, width = shape_of(weights, "embedding.weight")
    layers = count_blocks(weights)
    mlp_width = shape_of(weights, "blocks.0.mlp.up.weight")[0]
    length = shape_of(weights, "positions.weight")[0]
    check_stated(
        n_layer=(stated.n_layer, layers),
        n_embd=(stated.n_embd, width),
        n_inner=(stated.n_inner, mlp_width),
        n_positions=(stated.n_positions, length),
        vocab_size=(stated.vocab_size, rows),
    )

    vocabulary = source.vocabulary(tokenizer)
    info = vocabulary.info
    weights = without_padding(weights, tokens=max(vocabulary.backend.pieces.values()) + 1)
    if info.mask_id == len(weights["embedding.weight"]):
        # The mask starts as the average token. Its logit is removed, so it changes no prediction.
        for name in weights.keys() & {"embedding.weight", "output.weight"}:
            table = weights[name]
            weights[name] = torch.cat([table, table.float().mean(0, keepdim=True)])
    network = NetworkConfig(
        vocab=len(weights["embedding.weight"]),
        layers=layers,
        width=width,
        heads=stated.n_head,
        mlp_width=mlp_width,
        block="gpt2",
        pattern=CAUSAL,
        tie_embeddings=stated.tie_word_embeddings,
        attention_bias=True,
        mask_id=info.mask_id,
        length=length,
        positions="absolute",
    )
    # It has never seen the EOS that closes each of our rows, so that is not scored.
    config = text_model_config(
        network, vocabulary, kind="autoregressive", noise="none", score_frame=False, is_framed=False
    )
    return Imported(config, weights, vocabulary)
