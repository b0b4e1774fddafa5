"""The checkpoints of MDLM's, DUO's and LoopMDM's own code, from the hub or from Lightning."""

import logging
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BaseModel, Field, StrictBool
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.loading import load_vocabulary
from pretrain.importing.source import (
    Imported,
    Inert,
    Size,
    Source,
    check_stated,
    read_pickle,
    text_model_config,
    unwrapped,
)
from pretrain.importing.weights import (
    Weights,
    count_layers,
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
    r"backbone\.loop_norm\.weight": "loop_norm.weight",
    r"backbone\.rotary_emb\.inv_freq": None,
}
# LoopMDM stores each block a second time, numbered within its head, middle or tail.
_COPY = re.compile(r"backbone\.(head|mid|tail)_blocks\.(\d+)\.(.*)")
# By the authors' names for their methods.
_NOISES = {"mdlm": "masked", "subs": "masked", "duo": "uniform", "duo_base": "uniform"}
_NOISES["distillation"] = "uniform"
_KINDS = {"masked": "masked_diffusion", "uniform": "uniform_diffusion"}


class _Recurrent(BaseModel):
    """LoopMDM's table of that name. Its code always adds the input."""

    head_layer_num: Annotated[int, Field(strict=True, ge=0)]
    tail_layer_num: Annotated[int, Field(strict=True, ge=0)]
    max_loop: Size
    use_loop_norm: StrictBool = True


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
    recurrent: _Recurrent | None = None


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
    algo = _setting(settings, "algo")
    algorithm = algo if isinstance(algo, dict) else settings
    own_method = _setting(algorithm, "name") or _setting(algorithm, "parameterization")
    stated = _Stated.model_validate(
        {
            "method": method or own_method,
            "n_heads": _setting(settings, "model", "n_heads"),
            "n_blocks": _setting(settings, "model", "n_blocks"),
            "hidden_dim": _setting(settings, "model", "hidden_size"),
            "model_length": length or _setting(settings, "model", "length"),
            "time_conditioning": _setting(algorithm, "time_conditioning"),
            "causal": _setting(algorithm, "causal_attention"),
            "recurrent": _recurrent_settings(settings) if algo == "recurrent" else None,
        }
    )
    raw = _without_copies(unwrapped(content["state_dict"]), stated.recurrent)
    averaged = _averaged(raw, averages=_setting(content, "ema", "shadow_params"))
    own_tokenizer = _setting(settings, "data", "tokenizer_name_or_path")
    return _build(averaged, stated, tokenizer or own_tokenizer)


def _recurrent_settings(settings: Any) -> dict[str, Any]:
    values = {key: _setting(settings, "recurrent", key) for key in _Recurrent.model_fields}
    return {key: value for key, value in values.items() if value is not None}


def _setting(node: Any, *keys: str) -> Any:
    """Read a setting from nested dicts, or from the inert remains of OmegaConf's nodes."""
    if isinstance(node, Inert) and isinstance(node.state, dict):
        node = node.state.get("_content", node.state.get("_val"))
    if not keys:
        # Hydra would have computed such a value.
        return None if isinstance(node, str) and "${" in node else node
    return _setting(node.get(keys[0]), *keys[1:]) if isinstance(node, dict) else None


def _without_copies(stored: Weights, recurrent: _Recurrent | None) -> Weights:
    """Each copy must be the block that the config puts in its place."""
    copies = [found for found in map(_COPY.fullmatch, stored) if found]
    originals = {name: tensor for name, tensor in stored.items() if not _COPY.fullmatch(name)}
    if recurrent is None:
        if copies:
            raise UserError(
                "it has LoopMDM's blocks, but not the config that says how often they loop; "
                "import the checkpoint as Lightning wrote it, with its hyper_parameters"
            )
        return originals
    layers = count_layers(renamed(originals, _NAMES))
    first = {"head": 0, "mid": recurrent.head_layer_num, "tail": layers - recurrent.tail_layer_num}
    for copy in copies:
        part, number, rest = copy.groups()
        original = originals.get(f"backbone.blocks.{first[part] + int(number)}.{rest}")
        # NaN is reported later, with its own advice.
        if original is None or not torch.equal(original.nan_to_num(), stored[copy[0]].nan_to_num()):
            raise UserError(
                f"its {copy[0]} is not the block that its recurrent.head_layer_num and "
                "tail_layer_num put there; the config is not of these weights"
            )
    return originals


def _averaged(raw: Weights, averages: Any) -> Weights:
    """The EMA is a list without names, in the order of the trainable parameters."""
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
        raise UserError(
            f"it is of the method {stated.method}; only MDLM, LoopMDM and DUO are supported"
        )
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
        n_blocks=(stated.n_blocks, count_layers(weights)),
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
        layers=count_layers(weights),
        width=width,
        heads=heads,
        mlp_width=shape_of(weights, "blocks.0.mlp.up.weight")[0],
        time_conditioning=timed,
        # DUO has no mask. The row at our mask's id is one more token of its noise and softmax.
        mask_id=vocabulary.info.mask_id if noise == "masked" else None,
        length=stated.model_length,
    )
    loops = 1
    if stated.recurrent is not None:
        network = _looped(network, stated.recurrent)
        loops = stated.recurrent.max_loop
    objective = {"kind": _KINDS[noise]}
    config = text_model_config(
        network, vocabulary, objective=objective, noise=noise, score_frame=True, loops=loops
    )
    return Imported(config, whole(weights), vocabulary)


def _looped(network: NetworkConfig, recurrent: _Recurrent) -> NetworkConfig:
    looped_layers = network.layers - recurrent.head_layer_num - recurrent.tail_layer_num
    if looped_layers < 1:
        raise UserError(f"its head and tail leave none of its {network.layers} layers to loop")
    return replace(
        network,
        loop_start=recurrent.head_layer_num,
        loop_layers=looped_layers,
        loop_add_input=True,
        loop_norm=recurrent.use_loop_norm,
    )
