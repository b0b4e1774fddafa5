"""GPT-2, in the layout of transformers."""

import re
from typing import Any

import torch

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.importing.source import (
    Imported,
    Source,
    count_blocks,
    renamed,
    shape_of,
    text_model_config,
)
from pretrain.network.config import NetworkConfig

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
# Our network computes what these settings give.
_REQUIRED = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
}


def read_gpt2(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    for key, value in _REQUIRED.items():
        if settings.get(key, value) != value:
            raise UserError(f"it has {key} = {settings[key]}, and only {value} is supported")
    stored = {name.removeprefix("transformer."): each for name, each in source.weights().items()}
    weights = renamed(stored, _NAMES)
    for name in weights:
        # GPT-2 keeps each matrix as [inputs, outputs].
        if re.fullmatch(r"blocks\.\d+\.(attention|mlp)\.\w+\.weight", name):
            weights[name] = weights[name].T
    tokens, width = shape_of(weights, "embedding.weight")
    table = weights["embedding.weight"]
    if not torch.equal(weights.pop("output.weight", table), table):
        raise UserError(
            "its lm_head.weight is not its input table, and only tied ones are supported"
        )

    vocabulary = load_vocabulary(tokenizer or source.name)
    info = vocabulary.info
    if info.mask_id == tokens:
        # The mask starts as the average token. Its logit is removed, so it changes no prediction.
        weights["embedding.weight"] = torch.cat([table, table.float().mean(0, keepdim=True)])
    network = NetworkConfig(
        vocab=len(weights["embedding.weight"]),
        layers=count_blocks(weights),
        width=width,
        heads=settings.get("n_head", 12),
        mlp_width=shape_of(weights, "blocks.0.mlp.up.weight")[0],
        block="gpt2",
        causal=True,
        tie_embeddings=True,
        attention_bias=True,
        mask_id=info.mask_id,
        length=shape_of(weights, "positions.weight")[0],
        positions="absolute",
    )
    # It has never seen the EOS that closes each of our rows, so that is not scored.
    config = text_model_config(
        network, vocabulary, kind="autoregressive", noise="none", score_frame=False
    )
    return Imported(config, weights, vocabulary)
