"""A folder that `pretrain export` wrote."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from data_pipeline.stored import read_json
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary
from pretrain.formats import upgrade
from pretrain.formats.model_folder import ModelConfig, StoredNetwork
from pretrain.formats.run_folder import MODEL_CONFIG
from pretrain.importing.source import Imported, Size, Source, check_stated, text_model_config
from pretrain.importing.weights import count_layers, renamed, shape_of, whole, without_padding
from pretrain.network.transformer import stored_name

MODEL_TYPE = "dlm-pretrain"
# The export's own tokenizer has the added tokens too, and so another fingerprint than the data.
TRAINING_TOKENIZER = "training-tokenizer"


def is_export(path: Path) -> bool:
    config = path / MODEL_CONFIG
    return config.is_file() and read_json(config).get("model_type") == MODEL_TYPE


class _Stated(BaseModel):
    """What transformers builds the model from. Fine-tuning may have changed `vocab_size`."""

    network: StoredNetwork
    loops: Size
    noise: str
    vocab_size: Size
    hidden_size: Size | None = None
    num_hidden_layers: Size | None = None


def read_export(source: Source, settings: dict[str, Any], tokenizer: str | None) -> Imported:
    stated = _Stated.model_validate(settings)
    by_path = renamed(source.weights(), {r"network\.(.*)": r"\1"})
    weights = {stored_name(path): tensor for path, tensor in by_path.items()}
    if stated.network.tie_embeddings and "output.weight" in weights:
        weights.setdefault("embedding.weight", weights.pop("output.weight"))
    rows, width = shape_of(weights, "embedding.weight")
    check_stated(
        vocab_size=(stated.vocab_size, rows),
        hidden_size=(stated.hidden_size, width),
        num_hidden_layers=(stated.num_hidden_layers, count_layers(weights)),
        width=(stated.network.width, width),
        layers=(stated.network.layers, count_layers(weights)),
    )
    if "training" not in settings:
        vocabulary = source.vocabulary(tokenizer)
        return Imported(_from_model_card(source, stated, vocabulary), whole(weights), vocabulary)
    config = ModelConfig.model_validate(settings["training"])
    if tokenizer is None and rows == config.network.vocab:
        names = (config.tokenizer.file, CONFIG)
        file, _ = (source.file(f"{TRAINING_TOKENIZER}/{name}") for name in names)
        tokenizer = None if file is None else str(file)
    vocabulary = source.vocabulary(tokenizer)
    weights = without_padding(weights, tokens=vocabulary.info.vocab_size)
    network = replace(stated.network, vocab=len(weights["embedding.weight"]))
    config = config.model_copy(update={"network": network, "loops": stated.loops})
    return Imported(config, whole(weights), vocabulary)


def _from_model_card(source: Source, stated: _Stated, vocabulary: Vocabulary) -> ModelConfig:
    card = source.file("README.md")
    facts = upgrade.export_facts(card.read_text("utf-8") if card else "", stated.noise)
    return text_model_config(
        stated.network, vocabulary, noise=stated.noise, loops=stated.loops, **facts
    )
