"""Write a model in any layout. Ours has the model's own source beside its weights."""

import ast
import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.stored import write_json
from data_pipeline.vocabulary.chat import ChatTemplate
from data_pipeline.vocabulary.loading import GENERATION_CONFIG
from pretrain.export.card import model_card
from pretrain.export.native import write_native
from pretrain.export.tokenizer import adds_bos, newline_tokens, special_ids, write_tokenizer
from pretrain.formats.engines import GGUF, Portability
from pretrain.formats.families import Family, method_of
from pretrain.formats.model_folder import save_tensors
from pretrain.formats.run_folder import WEIGHTS
from pretrain.importing.own_export import MODEL_TYPE, TRAINING_TOKENIZER
from pretrain.model import Model, load

_MODELING = "modeling_dlm"
_OWN_PACKAGES = ("pretrain.", "data_pipeline.")
# For a model that sees the whole row. One of blocks writes a token in each call.
_USUAL_STEPS = 64


def export(
    run: Path,
    out: Path,
    *,
    layout: str = "dlm",
    licence: str | None = None,
    trust_code: bool = False,
) -> Family | None:
    """Return the family that the model was written in, unless it keeps our own layout."""
    if out.exists() and (layout == GGUF or not out.is_dir() or any(out.iterdir())):
        wanted = "a new file" if layout == GGUF else "an empty folder"
        raise UserError(f"{out} is not {wanted}; choose another --out")
    # The other layouts are written from the stored tensors, in their own type.
    model = load(run, "cpu" if layout == "dlm" else "meta", trust_code=trust_code)
    config = model.config
    if licence:
        config.base = config.base.model_copy(update={"licence": licence})
    portability = Portability(config.network, config.loops, config.noise, model.vocabulary)
    if layout == "native":
        layout = portability.native(preferred=config.base.family)
    family = None if layout == "dlm" else portability.family(layout)
    out = out.absolute()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
        partial = Path(scratch, out.name)
        if family is not None and layout == GGUF:
            from pretrain.export.llama_cpp import write_gguf

            write_gguf(model, family, partial)
        else:
            partial.mkdir()
            (partial / "README.md").write_text(model_card(model, family), "utf-8")
            if family is None:
                _write_own(model, partial)
            else:
                write_native(model, family, partial)
        partial.rename(out)
    return family


def _write_own(model: Model, folder: Path) -> None:
    weights = {f"network.{name}": tensor for name, tensor in model.network.named_parameters()}
    save_tensors(folder / WEIGHTS, weights)
    config = _config(model)
    write_json(folder / "config.json", config)
    write_json(folder / GENERATION_CONFIG, _generation_defaults(model, config))
    (folder / f"{_MODELING}.py").write_text(model_source(), "utf-8")
    write_tokenizer(model, folder, special_ids(model.config.tokenizer), add_bos=adds_bos(model))
    (folder / TRAINING_TOKENIZER).mkdir()
    model.vocabulary.save(folder / TRAINING_TOKENIZER)


def _generation_defaults(model: Model, config: dict[str, Any]) -> dict[str, Any]:
    method = method_of(model.config.network)
    defaults = {key: config[key] for key in ("bos_token_id", "pad_token_id")}
    if model.config.network.causal:
        defaults["eos_token_id"] = config["stop_token_ids"]
    if method == "causal":
        return defaults
    samplers = model.noise.samplers
    sampler = next(name for name in ("verify", "spread", *samplers) if name in samplers)
    steps = {"steps": _USUAL_STEPS} if method == "full" else {}
    return defaults | {"do_sample": True, "top_k": 0, "sampler": sampler, **steps}


def _config(model: Model) -> dict[str, Any]:
    config = model.config
    is_causal = config.network.causal
    name = "DlmForCausalLM" if is_causal else "DlmForDiffusion"
    config_name = "DlmCausalConfig" if is_causal else "DlmConfig"
    auto = "AutoModelForCausalLM" if is_causal else "AutoModelForMaskedLM"
    layout = config.prompt_layout
    newline = newline_tokens(model.vocabulary, layout.prompt_end) if layout.prompt_end else None
    classes = {"AutoConfig": config_name, "AutoModel": name, auto: name}
    if config.network.pattern.kind == "blocks":
        classes["AutoModelForCausalLM"] = "DlmForWriting"
    # transformers' server would look any `architectures` up among its own classes.
    return {
        "model_type": MODEL_TYPE,
        "auto_map": {key: f"{_MODELING}.{own}" for key, own in classes.items()},
        "network": asdict(config.network),
        "loops": config.loops,
        "noise": config.noise,
        "layout": config.layout,
        "is_framed": config.is_framed,
        "has_any_length": config.has_any_length,
        "row_layout": asdict(layout),
        "newline": newline,
        **_chat_tokens(model),
        "predicts_posterior": model.objective.predicts_posterior,
        # For `pretrain import`.
        "training": config.model_dump(mode="json", exclude={"training_data"}),
        "vocab_size": config.network.vocab,
        "hidden_size": config.network.width,
        "num_hidden_layers": config.network.layers,
        # The states at a causal row's last positions have never learned to predict text.
        "max_position_embeddings": layout.context_window if is_causal else config.length,
        "tie_word_embeddings": config.network.tie_embeddings,
        "use_cache": is_causal,
        "dtype": "float32",
        **{f"{role}_token_id": index for role, index in special_ids(config.tokenizer).items()},
    }


def _chat_tokens(model: Model) -> dict[str, Sequence[int]]:
    """Return the tokens that end an answer, and those by which the model can tell a chat."""
    with suppress(UserError):
        template = ChatTemplate(model.vocabulary)
        return {"stop_token_ids": template.stop_ids, "answer_header": template.answer_header}
    return {"stop_token_ids": model.vocabulary.stop_ids, "answer_header": []}


def model_source() -> str:
    """Return the model as the single file that transformers expects: our modules, joined.

    Each module follows those that it imports, in place of those imports. So they must import one
    another's names as `from module import name`, and no name may have two meanings among them.
    """
    sources: dict[str, str] = {}

    def add(module: str) -> None:
        source = inspect.getsource(import_module(module))
        lines = source.splitlines(keepends=True)
        for node in reversed(ast.parse(source).body):
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith(_OWN_PACKAGES):
                del lines[node.lineno - 1 : node.end_lineno]
                if node.module not in sources:
                    add(str(node.module))
        sources[module] = "".join(lines)

    add(f"{__package__}.{_MODELING}")
    return "\n\n".join(f"# From {module}\n{source}" for module, source in sources.items())
