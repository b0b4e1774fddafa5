"""The files of a model that is to be imported, and what an importer makes of them."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.formats.model_config import WEIGHTS, ModelConfig
from pretrain.network.config import NetworkConfig

Weights = dict[str, Tensor]


class Imported(NamedTuple):
    """The weights have our names."""

    config: ModelConfig
    weights: Weights
    vocabulary: Vocabulary


def text_model_config(
    network: NetworkConfig, vocabulary: Vocabulary, *, kind: str, noise: str, score_frame: bool
) -> ModelConfig:
    """Of a plain network for packed text."""
    return ModelConfig(
        network=network,
        objective={"kind": kind},
        noise=noise,
        loops=1,
        layout="packed",
        score_frame=score_frame,
        tokenizer=vocabulary.info,
        flops=0,
        convention="dense",
    )


@dataclass(frozen=True)
class Source:
    """A folder, or a name on the hub."""

    name: str

    def file(self, name: str) -> Path | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, name))
        except RemoteEntryNotFoundError:
            return None
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise UserError(
                f"{self.name} is not a folder, and the Hugging Face hub did not give it ({reason})"
            ) from None

    def weights(self) -> Weights:
        if path := self.file(WEIGHTS):
            return _read_safetensors(path)
        if index := self.file(f"{WEIGHTS}.index.json"):
            return self._weights_in_shards(index)
        if path := self.file("pytorch_model.bin"):
            return read_pickle(path)
        raise UserError(f"{self.name} has neither {WEIGHTS} nor pytorch_model.bin")

    def _weights_in_shards(self, index: Path) -> Weights:
        shard_by_tensor = read_json(index).get("weight_map")
        if not isinstance(shard_by_tensor, dict):
            raise UserError(f"{index} is damaged: it has no weight_map")
        weights: Weights = {}
        for shard in sorted(set(map(str, shard_by_tensor.values()))):
            path = self.file(shard)
            if path is None:
                raise UserError(f"the file {shard}, which {index.name} lists, is missing")
            weights |= _read_safetensors(path)
        return weights


def _read_safetensors(path: Path) -> Weights:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error})") from None


class Inert:
    """Stands for every class and function that a pickle names. It only keeps what it is given."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def read_pickle(path: Path) -> Any:
    """With torch's restricted unpickler, which calls only torch's own builders of tensors."""
    try:
        if not zipfile.is_zipfile(path):
            # torch's format before version 1.6, which can be neither listed nor mapped.
            return torch.load(path, map_location="cpu", weights_only=True)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins = [(type("Inert", (Inert,), {}), name) for name in names]
        with torch.serialization.safe_globals(list(stand_ins)):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        reason = re.search(r"WeightsUnpickler error: *(.*)|(Trying to load.*)|$", str(error))
        assert reason is not None
        raise UserError(
            f"{path} cannot be read without running code, or is damaged "
            f"({reason[1] or reason[2] or repr(error).splitlines()[0]})"
        ) from None


def renamed(weights: Mapping[str, Tensor], rules: Mapping[str, str | None]) -> Weights:
    """Each rule is a pattern for a whole name, and its replacement. None drops the tensor."""
    placed = {}
    unplaced = []
    for name, tensor in weights.items():
        pattern = next((pattern for pattern in rules if re.fullmatch(pattern, name)), None)
        if pattern is None or not isinstance(tensor, Tensor):
            unplaced.append(name)
        elif (replacement := rules[pattern]) is not None:
            placed[re.sub(f"^{pattern}$", replacement, name)] = tensor
    if unplaced:
        more = f", and {len(unplaced) - 5} more" if len(unplaced) > 5 else ""
        raise UserError(f"there is no place for the tensors {', '.join(unplaced[:5])}{more}")
    return placed


def shape_of(weights: Weights, name: str) -> torch.Size:
    if name not in weights:
        raise UserError(f"the tensor {name} is missing")
    return weights[name].shape


def count_blocks(weights: Weights) -> int:
    return len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
