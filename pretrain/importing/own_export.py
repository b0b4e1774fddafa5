"""A folder that `pretrain export` wrote."""

import re
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary, load_vocabulary
from pretrain.formats.model_config import MODEL_CONFIG, ModelConfig
from pretrain.importing.source import Imported, Source, renamed

MODEL_TYPE = "dlm-pretrain"
# The export's own tokenizer has the added tokens too, and so another fingerprint than the data.
TRAINING_TOKENIZER = "training-tokenizer"

_NAMES: dict[str, str | None] = {
    r"network\.(?:head|mid|tail)_blocks\.(.*)": r"blocks.\1",
    r"network\.(.*)": r"\1",
}


def is_export(path: Path) -> bool:
    config = path / MODEL_CONFIG
    return config.is_file() and read_json(config).get("model_type") == MODEL_TYPE


def read_export(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    weights = renamed(source.weights(), _NAMES)
    if "training" not in settings:
        vocabulary = load_vocabulary(tokenizer or source.name)
        return Imported(_from_model_card(source, settings, vocabulary), weights, vocabulary)
    config = ModelConfig.model_validate(settings["training"])
    files = [
        source.file(f"{TRAINING_TOKENIZER}/{name}") for name in (config.tokenizer.file, CONFIG)
    ]
    vocabulary = load_vocabulary(tokenizer or files[0] or source.name)
    return Imported(config, weights, vocabulary)


def _from_model_card(
    source: Source, settings: dict[str, Any], vocabulary: Vocabulary
) -> ModelConfig:
    """Version 0.1.0 recorded the objective and the layout only there."""
    card = source.file("README.md")
    text = card.read_text("utf-8") if card else ""
    kind = re.search(r"\| Objective \| (\w+) \|", text.replace("\\_", "_"))
    layout = re.search(r"had the (\w+) layout", text)
    if kind is None or layout is None:
        raise UserError("this export of version 0.1.0 needs its README.md; restore it")
    if layout[1] == "padded" and settings["noise"] != "none":
        raise UserError(
            "this export of version 0.1.0 lacks its rows' lengths; export its run again"
        )
    return ModelConfig.model_validate(
        {
            **{key: settings[key] for key in ("network", "noise", "loops")},
            "objective": {"kind": kind[1]},
            "layout": layout[1],
            "score_frame": False,
            "tokenizer": vocabulary.info,
            "flops": 0,
            "convention": "dense",
        }
    )
