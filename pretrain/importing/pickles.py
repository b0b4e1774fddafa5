"""Read a file of `torch.save` without running anything that it names."""

import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from data_pipeline.errors import UserError


class Inert:
    """Stands for a class or a function that a pickle names. It only keeps what it is given."""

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
    """With torch's restricted unpickler, which calls only torch's own builders of tensors."""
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
    """Without torch's advice, which is to run the file's code."""
    first = error.__context__ if isinstance(error.__context__, pickle.UnpicklingError) else error
    sentence = re.split(r"\. |\n", str(first))[0]
    return type(error).__name__ if not sentence or "weights_only" in sentence else sentence
