"""config.json of a trained model."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ValidationError

from data_pipeline.errors import UserError
from data_pipeline.manifest import Layout, TokenizerInfo, fingerprint
from data_pipeline.shards import checksum
from data_pipeline.stored import read_json, read_versioned
from pretrain.batches import row_layout
from pretrain.flops import Convention
from pretrain.formats import upgrade
from pretrain.formats.run_folder import MODEL_CONFIG, RunFolder, write_checksummed
from pretrain.layouts import RowLayout, Unframed
from pretrain.network.config import NetworkConfig

FORMAT_VERSION = 2


StoredNetwork = Annotated[NetworkConfig, BeforeValidator(upgrade.network)]


class PluginFacts(BaseModel, frozen=True):
    """What sampling and scoring must know of an objective from another package."""

    predicts_posterior: bool = False
    has_own_likelihood: bool = False


class ModelConfig(BaseModel):
    """`flops` is all the training behind the weights, with that of any model they began as.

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
    # Of some training rows, for a diffusion model of padded rows, which is told each row's length.
    row_lengths: list[int] = []
    plugin: PluginFacts | None = None
    flops_are_known: bool = True
    # The share of its run's budget that a milestone was kept for.
    milestone: float | None = None
    # The source, for a model that `pretrain import` made. It has no run.
    imported_from: str | None = None
    # Whether such a model lies behind the run that made this one.
    began_as_import: bool = False
    # The type of the tensors in that source, and whether its rows had our layout's frame.
    imported_dtype: str = "float32"
    is_framed: bool = True
    # The prepared folders behind the weights, by their fingerprints.
    training_data: dict[str, str] = {}

    @property
    def length(self) -> int:
        return self.network.length

    @property
    def was_pretrained_elsewhere(self) -> bool:
        return bool(self.imported_from) or self.began_as_import or not self.flops_are_known

    @property
    def row_layout(self) -> RowLayout:
        return row_layout(self.layout, self.length, self.tokenizer)

    @property
    def prompt_layout(self) -> RowLayout:
        """For lm-eval and the export, whose results are compared with those of the source."""
        layout = self.row_layout
        return layout if self.is_framed else Unframed(**asdict(layout))


def is_our_model(path: Path) -> bool:
    """Whether this is a run, or the model or a checkpoint of one. An export is not."""
    if RunFolder(path).has_begun:
        return True
    config = path / MODEL_CONFIG
    return config.is_file() and "format_version" in read_json(config)


def is_imported(path: Path) -> bool:
    config = path / MODEL_CONFIG
    return config.is_file() and bool(read_json(config).get("imported_from"))


def find_model(run: str | Path) -> tuple[Path, ModelConfig]:
    """The model's folder and config, from a finished run's folder or from its `model/`."""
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
    try:
        config = ModelConfig.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({where}); restore it") from None
    if upgrade.is_vouched_for(content, folder):
        return config
    if content.pop("checksum", None) != fingerprint(content):
        raise UserError(f"{path} is damaged (it does not match its checksum); restore it")
    return config


def check_tokenizer_files(folder: Path, config: ModelConfig) -> None:
    for name, sha256 in config.tokenizer_sha256.items():
        if not (folder / name).is_file() or checksum(folder / name) != sha256:
            raise UserError(
                f"the tokenizer in {folder} is not the model's ({name} is damaged or missing); "
                "restore it from the run's data"
            )
