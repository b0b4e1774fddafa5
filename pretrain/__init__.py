"""Pretraining for diffusion language models. The names here are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from data_pipeline.errors import UserError

if TYPE_CHECKING:
    from pretrain.model import Model, Sample, load
    from pretrain.training.job import train

__all__ = ["Model", "Sample", "UserError", "load", "train"]

_HOMES = {"Model": "model", "Sample": "model", "load": "model", "train": "training.job"}


def __getattr__(name: str) -> Any:
    # Importing torch on first use keeps `--help` quick.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
