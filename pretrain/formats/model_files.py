"""The weights and the tokenizer in a model's folder."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import flush_to_disk
from data_pipeline.vocabulary.loading import CONFIG
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.model_config import ModelConfig, write_model_config
from pretrain.formats.run_folder import INDEX, MODEL_CONFIG, WEIGHTS
from pretrain.network.transformer import shapes_only


def describe_model(config: ModelConfig, tokenizer_folder: Path, folder: Path, sha256: str) -> None:
    """Write all of a model but its weights."""
    tokenizer_sha256 = {}
    for name in (config.tokenizer.file, CONFIG):
        shutil.copyfile(tokenizer_folder / name, folder / name)
        flush_to_disk(folder / name)
        tokenizer_sha256[name] = checksum(tokenizer_folder / name)
    sums = {"weights_sha256": sha256, "tokenizer_sha256": tokenizer_sha256}
    write_model_config(folder, config.model_copy(update=sums))


def save_model(
    folder: Path, config: ModelConfig, write_weights: Callable[[Path], None], tokenizer_folder: Path
) -> None:
    unfinished = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    write_weights(unfinished / WEIGHTS)
    describe_model(config, tokenizer_folder, unfinished, checksum(unfinished / WEIGHTS))
    if folder.exists():
        # It may hold the user's own files. The config comes last, and vouches for the others.
        for file in sorted(unfinished.iterdir(), key=lambda file: file.name == MODEL_CONFIG):
            file.replace(folder / file.name)
        unfinished.rmdir()
        flush_to_disk(folder)
    else:
        unfinished.rename(folder)
    flush_to_disk(folder.parent)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    # safetensors leaves its files private, and a run folder is often shared with colleagues.
    path.chmod(path.parent.stat().st_mode & 0o666)
    flush_to_disk(path)


def stored_weights(folder: Path, config: ModelConfig) -> dict[str, Tensor]:
    """Checked, and mapped from their file in its own type, so that processes share one copy."""
    network = shapes_only(config.network)
    is_checkpoint = (folder / INDEX).exists()
    try:
        if is_checkpoint:
            checkpoint = Checkpoint(folder, verified_index(folder))
            weights = {name: checkpoint.tensor("ema", name) for name in network.weights()}
        else:
            weights = load_file(folder / WEIGHTS)
        network.check_shapes({name: tensor.shape for name, tensor in weights.items()})
        if not is_checkpoint and checksum(folder / WEIGHTS) != config.weights_sha256:
            raise ValueError("they do not match their checksum")
    except (OSError, SafetensorError, ValueError, KeyError) as error:
        if is_checkpoint:
            remedy = "use another checkpoint"
        elif config.imported_from:
            remedy = "delete that folder and import the model again"
        else:
            remedy = "delete that folder and repeat the training command, which writes it again"
        raise UserError(f"cannot load the weights in {folder} ({error}); {remedy}") from None
    return weights
