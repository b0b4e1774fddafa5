"""config.json of a trained model."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from data_pipeline.errors import UserError
from data_pipeline.manifest import Layout, TokenizerInfo
from data_pipeline.stored import read_versioned
from pretrain.flops import Convention
from pretrain.network.config import NetworkConfig
from pretrain.run_folder import RunFolder

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
MODEL_CONFIG = "config.json"

Noise = Literal["masked", "uniform", "none"]


class ModelConfig(BaseModel):
    """`flops` is all the training behind the weights, with that of any model they began as."""

    format_version: int = FORMAT_VERSION
    network: NetworkConfig
    objective: dict[str, Any]
    noise: Noise
    loops: int
    layout: Layout
    score_frame: bool
    tokenizer: TokenizerInfo
    flops: int
    convention: Convention
    weights_sha256: str = ""
    # Of some training rows, for a diffusion model of padded rows, which is told each row's length.
    row_lengths: list[int] = []

    @property
    def length(self) -> int:
        return self.network.length


def find_model(run: str | Path) -> tuple[Path, ModelConfig]:
    """The model's folder and config, from a finished run's folder or from its `model/`."""
    folder = Path(run)
    if not (folder / MODEL_CONFIG).is_file():
        folder = RunFolder(folder).finished_model()
    path = folder / MODEL_CONFIG
    try:
        return folder, ModelConfig.model_validate(read_versioned(path, "model", FORMAT_VERSION))
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"{path} is damaged ({where}); restore it") from None
