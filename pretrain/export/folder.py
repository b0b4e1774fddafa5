"""Write the folder: weights, config, the network's own source, tokenizer and model card."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.manifest import TokenizerInfo
from data_pipeline.stored import write_json
from data_pipeline.vocabulary.loading import CONFIG
from pretrain import network
from pretrain.batches import opening_id
from pretrain.export.card import model_card
from pretrain.formats.model_config import WEIGHTS
from pretrain.importing.own_export import MODEL_TYPE, TRAINING_TOKENIZER
from pretrain.model import Model, load, save_tensors

_MODELING = "modeling_dlm"


def export(run: Path, out: Path, *, trust_code: bool = False) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder; choose another --out")
    model = load(run, "cpu", trust_code=trust_code)
    partial = out.absolute().with_name(f".{out.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    weights = {f"network.{name}": tensor for name, tensor in model.network.named_parameters()}
    save_tensors(partial / WEIGHTS, weights)
    write_json(partial / "config.json", _config(model))
    _copy_source(partial)
    _write_tokenizer(model, partial)
    (partial / TRAINING_TOKENIZER).mkdir()
    model.vocabulary.save(partial / TRAINING_TOKENIZER)
    (partial / "README.md").write_text(model_card(model), "utf-8")
    partial.rename(out)


def _special_ids(tokenizer: TokenizerInfo) -> dict[str, int | None]:
    """A batch needs some token to pad with, and a row one to open with."""
    return {
        "bos": opening_id(tokenizer),
        "eos": tokenizer.eos_id,
        "pad": tokenizer.eos_id if tokenizer.pad_id is None else tokenizer.pad_id,
        "mask": tokenizer.mask_id,
    }


def _config(model: Model) -> dict[str, Any]:
    config = model.config
    name = "DlmForCausalLM" if config.network.causal else "DlmForDiffusion"
    auto = "AutoModelForCausalLM" if config.network.causal else "AutoModelForMaskedLM"
    return {
        "model_type": MODEL_TYPE,
        "architectures": [name],
        "auto_map": {
            "AutoConfig": f"{_MODELING}.DlmConfig",
            "AutoModel": f"{_MODELING}.{name}",
            auto: f"{_MODELING}.{name}",
        },
        "network": asdict(config.network),
        "loops": config.loops,
        "noise": config.noise,
        "layout": config.layout,
        "predicts_posterior": model.objective.predicts_posterior,
        # For `pretrain import`.
        "training": config.model_dump(mode="json", exclude={"training_data"}),
        "vocab_size": config.network.vocab,
        "hidden_size": config.network.width,
        "num_hidden_layers": config.network.layers,
        "max_position_embeddings": config.length,
        "tie_word_embeddings": config.network.tie_embeddings,
        "use_cache": config.network.causal,
        "dtype": "float32",
        **{f"{role}_token_id": index for role, index in _special_ids(config.tokenizer).items()},
    }


def _copy_source(folder: Path) -> None:
    files = [
        path
        for path in sorted(Path(network.__file__).parent.glob("*.py"))
        if path.stem != "__init__"
    ]
    files.append(Path(__file__).with_name("denoising.py"))
    for path in files:
        shutil.copyfile(path, folder / path.name)
    source = Path(__file__).with_name(f"{_MODELING}.py").read_text("utf-8")
    source = re.sub(r"from pretrain\.\w+\.", "from .", source)
    # transformers takes along only the files that the model's own file imports.
    imports = "".join(f"from .{path.stem} import __name__ as _\n" for path in files)
    (folder / f"{_MODELING}.py").write_text(f"{source}\n\n{imports}", "utf-8")


def _write_tokenizer(model: Model, folder: Path) -> None:
    """With the ids that were added for training, and adding nothing to a text by itself."""
    from tokenizers import AddedToken, Tokenizer

    vocabulary = model.vocabulary
    info = vocabulary.info
    backend = vocabulary.backend
    roles = _special_ids(info)
    spellings = {index: vocabulary.decode([index]) for index in roles.values() if index is not None}
    config: dict[str, Any] = {
        f"{role}_token": None if index is None else spellings[index]
        for role, index in roles.items()
    }
    config |= {
        "model_max_length": model.config.length,
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left" if model.noise.causal else "right",
        "clean_up_tokenization_spaces": False,
    }
    if backend.file == "tokenizer.json":
        tokenizer = Tokenizer.from_buffer(backend.content)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None
        tokenizer.add_special_tokens(
            [AddedToken(spellings[i], normalized=False) for i in sorted(spellings)]
        )
        tokenizer.save(str(folder / backend.file))
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    else:
        (folder / backend.file).write_bytes(backend.content)
        added = {
            index: {"content": text, "special": True} for index, text in sorted(spellings.items())
        }
        config |= {
            "tokenizer_class": "SentencePieceBackend",
            "added_tokens_decoder": added,
            "legacy": True,
        }
        config["unk_token"] = next(
            piece for piece, index in backend.pieces.items() if index == info.unk_id
        )
    write_json(folder / CONFIG, config)
