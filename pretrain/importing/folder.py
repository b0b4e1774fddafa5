"""From a source of any supported kind to a model folder."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from pydantic import ValidationError

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json
from pretrain.formats.families import FAMILIES
from pretrain.formats.model_folder import ModelConfig, is_our_model, save_model
from pretrain.formats.record import Base
from pretrain.formats.run_folder import MODEL_CONFIG
from pretrain.importing.gpt2 import read_gpt2
from pretrain.importing.llama import read_llama
from pretrain.importing.own_export import MODEL_TYPE, read_export
from pretrain.importing.published_dit import read_from_hub, read_lightning
from pretrain.importing.source import Imported, Source
from pretrain.importing.weights import STORED_TYPES, Pieces, stacked_shape, write_pieces
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import shapes_only

# By the `model_type` of a config.json.
_READERS: dict[str, Callable[..., Imported]] = {
    MODEL_TYPE: read_export,
    "gpt2": read_gpt2,
    **{each.model_type.lower(): partial(read_llama, each) for each in FAMILIES.values()},
    **dict.fromkeys(("mdlm", "duo"), read_from_hub),
}
_WITH_BLOCKS = ("sdar", "nemotron_labs_diffusion")


def import_model(
    source: str,
    out: Path,
    *,
    flops: int | None = None,
    tokenizer: str | None = None,
    method: str | None = None,
    length: int | None = None,
    block_length: int | None = None,
    shift_outputs: bool = False,
) -> ModelConfig:
    told = {"model_length": length, "block_size": block_length, "shift_outputs": shift_outputs}
    told = {key: value for key, value in told.items() if value}
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder; choose another --out")
    try:
        config, weights, vocabulary = _read(source, tokenizer, method, told)
        if vocabulary.info.vocab_size != config.network.vocab:
            raise UserError(
                f"it has {config.network.vocab:,} tokens, and the tokenizer "
                f"{vocabulary.info.vocab_size:,} with the mask; name its own with --tokenizer"
            )
        _check_heads(config.network)
        _check_values(weights)
        shapes = {name: stacked_shape(pieces) for name, pieces in weights.items()}
        shapes_only(config.network).check_shapes(shapes)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        found = "no value" if problem["type"] == "missing" else repr(problem["input"])
        reason = problem["msg"].replace("Input", "it")
        raise UserError(
            f"cannot import {source}: its config has {where} = {found}; {reason}"
        ) from None
    except (UserError, ValueError) as error:
        raise UserError(f"cannot import {source}: {error}") from None
    facts = {
        "tokenizer": vocabulary.info,
        "flops": flops or 0,
        "flops_are_known": flops is not None,
        "imported_from": source,
        "imported_dtype": _dtype_of(weights),
    }
    config = config.model_copy(update=facts)
    with TemporaryDirectory() as scratch:
        vocabulary.save(Path(scratch))
        write = partial(write_pieces, weights=weights)
        save_model(out.absolute(), config, write, tokenizer_folder=Path(scratch))
    return config


def _check_heads(network: NetworkConfig) -> None:
    # Rotary positions pair up each head's channels.
    channels = 1 if network.positions == "absolute" else 2
    all_heads = network.width if network.head_width is None else network.heads * network.head_width
    if network.heads < 1 or all_heads % (channels * network.heads):
        raise UserError(f"{network.heads} heads do not fit its width of {all_heads}")
    if network.heads % (network.kv_heads or 1):
        raise UserError(f"its {network.kv_heads} heads of keys do not divide its {network.heads}")


def _check_values(weights: Pieces) -> None:
    for name, pieces in weights.items():
        for piece in pieces:
            if piece.dtype not in STORED_TYPES:
                raise UserError(f"the tensor {name} is {piece.dtype}; use the unquantised weights")
            # Unlike isfinite, these make no tensor of the piece's size.
            if piece.numel() and not torch.stack(piece.aminmax()).isfinite().all():
                raise UserError(
                    f"the tensor {name} holds NaN or infinity; use a checkpoint from before its "
                    "run diverged"
                )


def _dtype_of(weights: Pieces) -> str:
    """Name the type of the layers' matrices. Norms and tables are often kept finer."""
    blocks = (pieces[0] for name, pieces in weights.items() if name.startswith("blocks."))
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in blocks if tensor.ndim == 2))
    return str(dtype).removeprefix("torch.")


def _read(name: str, tokenizer: str | None, method: str | None, told: dict[str, Any]) -> Imported:
    """`told` has what the user's flags add to the source's config."""
    path = Path(name).expanduser()
    if path.suffix == ".ckpt" and not path.exists():
        raise UserError("there is no such file")
    if is_our_model(path):
        raise UserError("it is one of our own models already, which every command takes as it is")
    source = Source(name)
    file = None if path.is_file() else source.file(MODEL_CONFIG)
    settings = read_json(file) if file else {}
    kind = str(settings.get("model_type")).lower()
    is_a2d = kind.startswith("a2d")
    if "shift_outputs" in told and not is_a2d:
        raise UserError("--shift-outputs is for an a2d model, and this one's kind says it")
    if "block_size" in told and (method or not (is_a2d or kind in _WITH_BLOCKS)):
        raise UserError("--block-length is for SDAR, Nemotron, and an a2d model without --method")
    if file is None:
        checkpoints = [path] if path.is_file() else sorted(path.glob("*.ckpt"))
        if len(checkpoints) != 1:
            raise UserError(f"it has no {MODEL_CONFIG}; for Lightning, name one .ckpt file")
        return read_lightning(checkpoints[0], tokenizer, method, told.get("model_length"))
    if is_a2d and method == "mdlm":
        told = told | {"block_size": None}
    elif method:
        raise UserError("--method is for a Lightning checkpoint, and this config names its own")
    if kind not in _READERS:
        raise UserError(f"its model_type is {kind}, and these are supported: {', '.join(_READERS)}")
    if "model_length" in told and kind in (MODEL_TYPE, "gpt2"):
        raise UserError("this model keeps the length of its rows; leave --length out")
    imported = _READERS[kind](source, settings | told, tokenizer)
    base = imported.config.base
    imported.config.base = Base(
        name=base.name if path.exists() else name,
        licence=source.licence() or base.licence,
        family=base.family,
    )
    return imported
