"""Raw text to Arrow shards of tokens. The names here are the public API; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from data_pipeline.errors import UserError

if TYPE_CHECKING:
    from data_pipeline.inspection import inspect, verify
    from data_pipeline.preparation import prepare
    from data_pipeline.sources.records import ReadOptions
    from data_pipeline.vocabulary.training import train_tokenizer

__all__ = ["ReadOptions", "UserError", "inspect", "prepare", "train_tokenizer", "verify"]

_HOMES = {
    "ReadOptions": "sources.records",
    "inspect": "inspection",
    "prepare": "preparation",
    "train_tokenizer": "vocabulary.training",
    "verify": "inspection",
}


def __getattr__(name: str) -> Any:
    # Importing on first use keeps `--help` quick.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f"{__name__}.{_HOMES[name]}")
    return getattr(module, name)
