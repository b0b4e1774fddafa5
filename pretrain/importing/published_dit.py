"""The checkpoints that the authors of MDLM and DUO publish, from the hub or from Lightning."""

import logging
from pathlib import Path
from typing import Any

from pydantic import BaseModel, StrictBool
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.importing.pickles import Inert, read_pickle
from pretrain.importing.source import (
    Imported,
    Size,
    Source,
    check_stated,
    text_model_config,
    unwrapped,
)
from pretrain.importing.weights import (
    Weights,
    count_blocks,
    renamed,
    shape_of,
    whole,
    without_padding,
)
from pretrain.network.config import NetworkConfig

logger = logging.getLogger(__name__)

_ROTARY = "backbone.rotary_emb.inv_freq"
_NAMES: dict[str, str | None] = {
    r"backbone\.vocab_embed\.embedding": "embedding.weight",
    r"backbone\.sigma_map\.mlp\.0\.(\w+)": r"noise_embedding.first.\1",
    r"backbone\.sigma_map\.mlp\.2\.(\w+)": r"noise_embedding.second.\1",
    r"backbone\.blocks\.(\d+)\.norm1\.(\w+)": r"blocks.\1.attention_norm.\2",
    r"backbone\.blocks\.(\d+)\.attn_qkv\.(\w+)": r"blocks.\1.attention.qkv.\2",
    r"backbone\.blocks\.(\d+)\.attn_out\.(\w+)": r"blocks.\1.attention.out.\2",
    r"backbone\.blocks\.(\d+)\.norm2\.(\w+)": r"blocks.\1.mlp_norm.\2",
    r"backbone\.blocks\.(\d+)\.mlp\.0\.(\w+)": r"blocks.\1.mlp.up.\2",
    r"backbone\.blocks\.(\d+)\.mlp\.2\.(\w+)": r"blocks.\1.mlp.down.\2",
    r"backbone\.blocks\.(\d+)\.adaLN_modulation\.(\w+)": r"blocks.\1.modulation.\2",
    r"backbone\.output_layer\.norm_final\.(\w+)": r"final_norm.\1",
    r"backbone\.output_layer\.linear\.(\w+)": r"output.\1",
    r"backbone\.output_layer\.adaLN_modulation\.(\w+)": r"final_modulation.\1",
    r"backbone\.rotary_emb\.inv_freq": None,
}
# By the authors' names for their methods.
_NOISES = {"mdlm": "masked", "subs": "masked", "duo": "uniform", "duo_base": "uniform"}
_NOISES["distillation"] = "uniform"
_KINDS = {"masked": "masked_diffusion", "uniform": "uniform_diffusion"}


class _Stated(BaseModel):
    """What the file says besides its tensors, under the hub's names. None where it does not say."""

    method: str | None
    n_heads: Size | None = None
    n_blocks: Size | None = None
    hidden_dim: Size | None = None
    vocab_size: Size | None = None
    model_length: Size | None = None
    time_conditioning: StrictBool | None = None
    causal: StrictBool | None = None


def read_from_hub(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    stated = _Stated.model_validate(settings | {"method": settings["model_type"].lower()})
    return _build(source.weights(), stated, tokenizer)


def read_lightning(
    path: Path, tokenizer: str | None, method: str | None, length: int | None
) -> Imported:
    content = read_pickle(path)
    if not (isinstance(content, dict) and isinstance(content.get("state_dict"), dict)):
        raise UserError("it has no state_dict, so it is not a Lightning checkpoint")
    settings = _setting(content, "hyper_parameters", "config")
    # DUO's code keeps under `algo` what MDLM's has at the top.
    algorithm = _setting(settings, "algo") or settings
    stated = _Stated(
        method=method or _setting(algorithm, "name") or _setting(algorithm, "parameterization"),
        n_heads=_setting(settings, "model", "n_heads"),
        n_blocks=_setting(settings, "model", "n_blocks"),
        hidden_dim=_setting(settings, "model", "hidden_size"),
        model_length=length or _setting(settings, "model", "length"),
        time_conditioning=_setting(algorithm, "time_conditioning"),
        causal=_setting(algorithm, "causal_attention"),
    )
    own_tokenizer = _setting(settings, "data", "tokenizer_name_or_path")
    return _build(_averaged(content), stated, tokenizer or own_tokenizer)


def _setting(node: Any, *keys: str) -> Any:
    """From nested dicts, or from the inert remains of OmegaConf's nodes."""
    if isinstance(node, Inert) and isinstance(node.state, dict):
        node = node.state.get("_content", node.state.get("_val"))
    if not keys:
        # Hydra would have computed such a value.
        return None if isinstance(node, str) and "${" in node else node
    return _setting(node.get(keys[0]), *keys[1:]) if isinstance(node, dict) else None


def _averaged(content: dict[str, Any]) -> Weights:
    """The EMA is a list without names, in the order of the trainable parameters."""
    raw = unwrapped(content["state_dict"])
    averages = _setting(content, "ema", "shadow_params")
    if averages is None:
        logger.warning("the checkpoint has no EMA, so these are its raw weights")
        return raw
    renamed(raw, _NAMES)
    names = [name for name in raw if name != _ROTARY]
    shapes = [average.shape for average in averages if isinstance(average, Tensor)]
    if [raw[name].shape for name in names] != shapes:
        raise UserError("its EMA does not have the shapes of its parameters, in their order")
    return raw | dict(zip(names, averages, strict=True))


def _build(stored: Weights, stated: _Stated, tokenizer: str | None) -> Imported:
    if stated.method is None:
        raise UserError("it does not say which method it is of; pass --method mdlm or --method duo")
    if stated.method not in _NOISES:
        raise UserError(f"it is of the method {stated.method}; only MDLM and DUO are supported")
    if stated.causal:
        raise UserError("it is causal, and only the diffusion models of this family are supported")
    noise = _NOISES[stated.method]
    weights = renamed(stored, _NAMES)
    rows, width = shape_of(weights, "embedding.weight")
    # A head has two channels for each rotary frequency.
    heads = width // max(2 * stored[_ROTARY].numel(), 1) if _ROTARY in stored else stated.n_heads
    if heads is None:
        raise UserError("it has neither rotary frequencies nor a setting that gives its heads")
    check_stated(
        n_heads=(stated.n_heads, heads),
        n_blocks=(stated.n_blocks, count_blocks(weights)),
        hidden_dim=(stated.hidden_dim, width),
        vocab_size=(stated.vocab_size, rows),
    )
    vocabulary = load_vocabulary(tokenizer or "gpt2")
    # Uniform noise draws every row of the table, so there none is mere padding.
    if noise == "masked":
        weights = without_padding(weights, tokens=vocabulary.info.vocab_size)
    timed = noise == "uniform" if stated.time_conditioning is None else stated.time_conditioning
    if stated.model_length is None:
        raise UserError("it does not state the length of its rows; pass it, as in --length 1024")
    network = NetworkConfig(
        vocab=len(weights["embedding.weight"]),
        layers=count_blocks(weights),
        width=width,
        heads=heads,
        mlp_width=shape_of(weights, "blocks.0.mlp.up.weight")[0],
        time_conditioning=timed,
        # DUO has no mask. The row at our mask's id is one more token of its noise and softmax.
        mask_id=vocabulary.info.mask_id if noise == "masked" else None,
        length=stated.model_length,
    )
    config = text_model_config(
        network, vocabulary, kind=_KINDS[noise], noise=noise, score_frame=True
    )
    return Imported(config, whole(weights), vocabulary)
