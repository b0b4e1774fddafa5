"""The files of a model that is to be imported, and what an importer makes of them."""

import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from safetensors import SafetensorError
from safetensors.torch import load_file
from yaml import YAMLError

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from pretrain.formats.model_folder import ModelConfig
from pretrain.formats.run_folder import WEIGHTS
from pretrain.importing.weights import Pieces, Weights
from pretrain.network.config import NetworkConfig

# A number in a source's config.
Size = Annotated[int, Field(strict=True, ge=1, le=2**24)]

_PICKLED_WEIGHTS = "pytorch_model.bin"
_STATE_KEYS = ("state_dict", "model_state_dict", "model", "module")
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_forward_module|_checkpoint_wrapped_module)\.")


class Imported(NamedTuple):
    """A model as an importer has read it, with our names for its weights."""

    config: ModelConfig
    weights: Pieces
    vocabulary: Vocabulary


def text_model_config(network: NetworkConfig, vocabulary: Vocabulary, **facts: Any) -> ModelConfig:
    """Describe a plain network for packed text, unless the `facts` say otherwise.

    Most have never seen the EOS that closes each of our rows, so that is not scored.
    """
    usual = {"loops": 1, "layout": "packed", "score_frame": False, "flops": 0}
    own = {"network": network, "tokenizer": vocabulary.info, "convention": "dense"}
    return ModelConfig.model_validate(usual | own | facts)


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

    def licence(self) -> str | None:
        """Return the licence that its card names."""
        from huggingface_hub import metadata_load

        # A README need not be a card, and a cache need not have it.
        with suppress(UserError, ValueError, YAMLError):
            card = self.file("README.md")
            match (metadata_load(card) or {}).get("license") if card else None:
                case str(licence) | [str(licence)]:
                    return licence
        return None

    def weights(self) -> Weights:
        for name, read in ((WEIGHTS, _read_safetensors), (_PICKLED_WEIGHTS, _read_state_dict)):
            if path := self.file(name):
                return unwrapped(read(path))
            if index := self.file(f"{name}.index.json"):
                return unwrapped(self._weights_in_shards(index, read))
        raise UserError(f"{self.name} has neither {WEIGHTS} nor {_PICKLED_WEIGHTS}")

    def _weights_in_shards(self, index: Path, read: Callable[[Path], Weights]) -> Weights:
        shard_by_tensor = read_json(index).get("weight_map")
        if not isinstance(shard_by_tensor, dict):
            raise UserError(f"{index} is damaged: it has no weight_map")
        weights: Weights = {}
        for shard in sorted(set(map(str, shard_by_tensor.values()))):
            path = self.file(shard)
            if path is None:
                raise UserError(f"the file {shard}, which {index.name} lists, is missing")
            weights |= read(path)
        return weights

    def vocabulary(
        self, chosen: str | None, *, rows: int | None = None, for_chat: bool = False
    ) -> Vocabulary:
        """Return the user's choice, or else the source's own, with the source's stop tokens."""
        try:
            vocabulary = load_vocabulary(chosen or self.name, for_chat=for_chat, most_tokens=rows)
        except UserError as error:
            advice = "" if chosen else "; name its tokenizer with --tokenizer, such as gpt2"
            raise UserError(f"{error}{advice}") from None
        return vocabulary.with_stops_beside(self.file) if chosen else vocabulary


def unwrapped(weights: Weights) -> Weights:
    """Remove the parts that torch.compile, DDP and Lightning put into the tensors' names."""
    return {_WRAPPERS.sub("", str(name)): tensor for name, tensor in weights.items()}


def _read_state_dict(path: Path) -> Weights:
    """A training script often keeps the weights under a key, beside its optimizer."""
    content = read_pickle(path)
    if not isinstance(content, dict):
        raise UserError(f"{path} holds no state_dict; save model.state_dict(), and not the model")
    inner = (content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict))
    return next(inner, content)


def _read_safetensors(path: Path) -> Weights:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error})") from None


def check_supported(settings: dict[str, Any], supported: dict[str, tuple[object, ...]]) -> None:
    """`supported` has each key's values that our network computes, with the default first."""
    for key, values in supported.items():
        if settings.get(key, values[0]) not in values:
            allowed = " or ".join(str(value) for value in values if value is not None) or "none"
            raise UserError(f"it has {key} = {settings[key]}, and only {allowed} is supported")


def check_stated(**pairs: tuple[int | None, int]) -> None:
    """Each pair is what the config says of that key, if anything, and what the tensors have."""
    for key, (stated, found) in pairs.items():
        if stated not in (None, found):
            raise UserError(
                f"its config has {key} = {stated}, and its tensors have {found}; the two files "
                "are not of one model, or one is damaged"
            )


class Inert:
    """This stands for a class or a function that a pickle names, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _stand_in(name: str) -> type:
    """torch fills only its own kinds of dict and list, so a container's stand-in makes those."""
    if name.lower().endswith("dict"):
        return type("Mapping", (), {"__new__": lambda *_: OrderedDict()})
    if name == "collections.deque":
        return type("Sequence", (), {"__new__": lambda *_: []})
    return type("Inert", (Inert,), {})


def read_pickle(path: Path) -> Any:
    """Read a file of `torch.save` without running anything that it names."""
    try:
        if not zipfile.is_zipfile(path):
            # torch's format before version 1.6, which can be neither listed nor mapped.
            return torch.load(path, map_location="cpu", weights_only=True)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_stand_in(name), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, LookupError) as error:
        raise UserError(
            f"{path} cannot be read without running code, or is damaged ({_reason(error)}); "
            "fetch it again, or have its author save the weights as safetensors"
        ) from None


def _reason(error: Exception) -> str:
    """Return the cause without torch's advice, which is to run the file's code."""
    first = error.__context__ if isinstance(error.__context__, pickle.UnpicklingError) else error
    sentence = re.split(r"\. |\n", str(first))[0]
    return type(error).__name__ if not sentence or "weights_only" in sentence else sentence
