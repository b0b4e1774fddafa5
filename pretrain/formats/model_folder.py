"""The files of a trained model: its config.json, its weights and its tokenizer."""

import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.manifest import Layout, TokenizerInfo
from data_pipeline.shards import checksum
from data_pipeline.stored import (
    fingerprint,
    flush_to_disk,
    naming_damage,
    read_json,
    read_versioned,
)
from data_pipeline.vocabulary.loading import CONFIG
from pretrain.data.batches import row_layout
from pretrain.data.layouts import RowLayout, Unframed
from pretrain.flops import Convention
from pretrain.formats import upgrade
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.record import Base
from pretrain.formats.run_folder import INDEX, MODEL_CONFIG, WEIGHTS, RunFolder, write_checksummed
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import shapes_only
from pretrain.noise.interface import OWN_NOISE

FORMAT_VERSION = 2


StoredNetwork = Annotated[NetworkConfig, BeforeValidator(upgrade.network)]


class PluginFacts(BaseModel, frozen=True):
    """What sampling and scoring must know of an objective from another package."""

    predicts_posterior: bool = False
    has_own_likelihood: bool = False


class Best(BaseModel, frozen=True):
    """Where in its run the weights of the best validation stood."""

    step: int
    epochs: float
    val_nll: float


class ModelConfig(BaseModel):
    """A model's config.json. `flops` is all its training, with that of any model it began as.

    Without `flops_are_known`, an imported model's unknown cost comes on top.
    """

    format_version: int = FORMAT_VERSION
    network: StoredNetwork
    objective: dict[str, Any]
    noise: str
    loops: int
    layout: Layout
    score_frame: bool
    tokenizer: TokenizerInfo
    flops: int
    convention: Convention
    weights_sha256: str = ""
    # The checksums of the tokenizer's files, by name.
    tokenizer_sha256: dict[str, str] = {}
    # A sample of the training rows' lengths, for a diffusion model of padded rows.
    row_lengths: list[int] = []
    plugin: PluginFacts | None = None
    flops_are_known: bool = True
    # The share of its run's budget that a milestone was kept for.
    milestone: float | None = None
    best: Best | None = None
    # The source, for a model that `pretrain import` made. It has no run.
    imported_from: str | None = None
    # Whether such a model lies behind the run that made this one.
    began_as_import: bool = False
    base: Base = Base()
    # The type of the tensors in that source, and whether its rows had our layout's frame.
    imported_dtype: str = "float32"
    is_framed: bool = True
    # The prepared folders behind the weights, by their fingerprints.
    training_data: dict[str, str] = {}

    @property
    def length(self) -> int:
        return self.network.length

    @property
    def needed_code(self) -> list[str]:
        """The classes from other packages without which the model cannot even sample."""
        noise = [self.objective["kind"]] if self.noise == OWN_NOISE else []
        return [*(module.kind for module in self.network.modules), *noise]

    @property
    def was_pretrained_elsewhere(self) -> bool:
        return bool(self.imported_from) or self.began_as_import or not self.flops_are_known

    @property
    def is_as_imported(self) -> bool:
        """Whether these are the weights of one of the `FAMILIES`, untouched by our runs."""
        return bool(self.imported_from and self.base.family and not self.began_as_import)

    @property
    def has_any_length(self) -> bool:
        """Whether the rows that it knows end with their text, as those of LLaDA and Dream do."""
        return self.is_as_imported

    @property
    def row_layout(self) -> RowLayout:
        return row_layout(self.layout, self.length, self.tokenizer)

    @property
    def prompt_layout(self) -> RowLayout:
        """The layout for lm-eval and the export, whose results must match an import's source."""
        layout = self.row_layout
        return layout if self.is_framed else Unframed(**asdict(layout))


def is_our_model(path: Path) -> bool:
    """Say whether this is a run, or the model or a checkpoint of one. An export is not."""
    if RunFolder(path).has_begun:
        return True
    config = path / MODEL_CONFIG
    return config.is_file() and "format_version" in read_json(config)


def is_imported(path: Path) -> bool:
    config = path / MODEL_CONFIG
    return config.is_file() and bool(read_json(config).get("imported_from"))


def find_model(run: str | Path) -> tuple[Path, ModelConfig]:
    """Return a model's folder and config, given that folder or its finished run."""
    folder = Path(run)
    if not (folder / MODEL_CONFIG).is_file():
        folder = RunFolder(folder).finished_model()
    return folder, read_model_config(folder)


def write_model_config(folder: Path, config: ModelConfig) -> None:
    content = config.model_dump(mode="json") | {"format_version": FORMAT_VERSION}
    write_checksummed(folder / MODEL_CONFIG, content)


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / MODEL_CONFIG
    content = read_versioned(path, "model", FORMAT_VERSION)
    with naming_damage(path, "restore it"):
        config = ModelConfig.model_validate(content)
    if upgrade.is_vouched_for(content, folder):
        return config
    if content.pop("checksum", None) != fingerprint(content):
        raise UserError(f"{path} is damaged (it does not match its checksum); restore it")
    return config


def best_so_far(folder: RunFolder) -> Best | None:
    """A folder that is lost or damaged gives None, and the next validation writes it again."""
    with suppress(UserError, FileNotFoundError):
        return read_model_config(folder.best).best
    return None


def check_tokenizer_files(folder: Path, config: ModelConfig) -> None:
    for name, sha256 in config.tokenizer_sha256.items():
        if not (folder / name).is_file() or checksum(folder / name) != sha256:
            raise UserError(
                f"the tokenizer in {folder} is not the model's ({name} is damaged or missing); "
                "restore it from the run's data"
            )


def describe_model(config: ModelConfig, tokenizer_folder: Path, folder: Path, sha256: str) -> None:
    """Write all of a model but its weights."""
    tokenizer_sha256 = {}
    for name in (config.tokenizer.file, CONFIG):
        shutil.copyfile(tokenizer_folder / name, folder / name)
        flush_to_disk(folder / name)
        tokenizer_sha256[name] = checksum(tokenizer_folder / name)
    sums = {"weights_sha256": sha256, "tokenizer_sha256": tokenizer_sha256}
    write_model_config(folder, config.model_copy(update=sums))


def _unfinished(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def save_model(
    folder: Path,
    config: ModelConfig,
    write_weights: Callable[[Path], object],
    tokenizer_folder: Path,
) -> None:
    unfinished = _unfinished(folder)
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        write_weights(unfinished / WEIGHTS)
        describe_model(config, tokenizer_folder, unfinished, checksum(unfinished / WEIGHTS))
    except OSError:
        # On a full disk, the next checkpoint needs this room.
        shutil.rmtree(unfinished, ignore_errors=True)
        raise
    finish_saving(folder)


def finish_saving(folder: Path) -> None:
    """Put a model that has been written whole in its place, also after a kill in between."""
    unfinished = _unfinished(folder)
    if not (unfinished / MODEL_CONFIG).exists():
        return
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
    """Check the weights, and map them from their file so that processes share one copy."""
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
        elif config.best:
            remedy = "restore them, or name the run's last weights in model/"
        elif config.imported_from:
            remedy = "delete that folder and import the model again"
        else:
            remedy = "delete that folder and repeat the training command, which writes it again"
        raise UserError(f"cannot load the weights in {folder} ({error}); {remedy}") from None
    return weights
