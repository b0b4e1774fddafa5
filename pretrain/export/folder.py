"""Write the folder: weights, config, the network's own source, tokenizer and model card."""

import re
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import write_json
from pretrain import layouts, network
from pretrain.export.card import model_card
from pretrain.export.tokenizer import newline_tokens, special_ids, write_tokenizer
from pretrain.formats.model_config import WEIGHTS
from pretrain.importing.own_export import MODEL_TYPE, TRAINING_TOKENIZER
from pretrain.model import Model, load, save_tensors

_MODELING = "modeling_dlm"
_MODELING_PARTS = ("base_model", "denoising", "framing")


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
    write_tokenizer(model, partial)
    (partial / TRAINING_TOKENIZER).mkdir()
    model.vocabulary.save(partial / TRAINING_TOKENIZER)
    (partial / "README.md").write_text(model_card(model), "utf-8")
    partial.rename(out)


def _config(model: Model) -> dict[str, Any]:
    config = model.config
    name = "DlmForCausalLM" if config.network.causal else "DlmForDiffusion"
    config_name = "DlmCausalConfig" if config.network.causal else "DlmConfig"
    auto = "AutoModelForCausalLM" if config.network.causal else "AutoModelForMaskedLM"
    layout = config.prompt_layout
    newline = newline_tokens(model.vocabulary, layout.prompt_end) if layout.prompt_end else None
    return {
        "model_type": MODEL_TYPE,
        "architectures": [name],
        "auto_map": {
            "AutoConfig": f"{_MODELING}.{config_name}",
            "AutoModel": f"{_MODELING}.{name}",
            auto: f"{_MODELING}.{name}",
        },
        "network": asdict(config.network),
        "loops": config.loops,
        "noise": config.noise,
        "layout": config.layout,
        "is_framed": config.is_framed,
        "row_layout": asdict(layout),
        "newline": newline,
        "predicts_posterior": model.objective.predicts_posterior,
        # For `pretrain import`.
        "training": config.model_dump(mode="json", exclude={"training_data"}),
        "vocab_size": config.network.vocab,
        "hidden_size": config.network.width,
        "num_hidden_layers": config.network.layers,
        # The states at a causal row's last positions have never learned to predict text.
        "max_position_embeddings": layout.context_window if model.noise.causal else config.length,
        "tie_word_embeddings": config.network.tie_embeddings,
        "use_cache": config.network.causal,
        "dtype": "float32",
        **{f"{role}_token_id": index for role, index in special_ids(config.tokenizer).items()},
    }


def _copy_source(folder: Path) -> None:
    files = [
        path
        for path in sorted(Path(network.__file__).parent.glob("*.py"))
        if path.stem != "__init__"
    ]
    files.append(Path(layouts.__file__))
    files += [Path(__file__).with_name(f"{name}.py") for name in _MODELING_PARTS]
    for path in files:
        (folder / path.name).write_text(_with_relative_imports(path), "utf-8")
    source = _with_relative_imports(Path(__file__).with_name(f"{_MODELING}.py"))
    # transformers takes along only the files that the model's own file imports.
    imports = "".join(f"from .{path.stem} import __name__ as _\n" for path in files)
    (folder / f"{_MODELING}.py").write_text(f"{source}\n\n{imports}", "utf-8")


def _with_relative_imports(path: Path) -> str:
    return re.sub(r"from pretrain\.(\w+\.)?", "from .", path.read_text("utf-8"))
