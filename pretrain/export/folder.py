"""Write the folder: weights, config, the model's own source, tokenizer and model card."""

import ast
import inspect
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from data_pipeline.console import markdown_text
from data_pipeline.errors import UserError
from data_pipeline.stored import write_json
from data_pipeline.vocabulary.chat import ChatTemplate
from data_pipeline.vocabulary.loading import GENERATION_CONFIG
from pretrain.export.tokenizer import adds_bos, newline_tokens, special_ids, write_tokenizer
from pretrain.formats.model_folder import save_tensors
from pretrain.formats.run_folder import WEIGHTS, RunFolder, step_of
from pretrain.importing.own_export import MODEL_TYPE, TRAINING_TOKENIZER
from pretrain.model import Model, load

_MODELING = "modeling_dlm"
_OWN_PACKAGES = ("pretrain.", "data_pipeline.")


def export(run: Path, out: Path, *, trust_code: bool = False) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder; choose another --out")
    model = load(run, "cpu", trust_code=trust_code)
    partial = out.absolute().with_name(f".{out.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    weights = {f"network.{name}": tensor for name, tensor in model.network.named_parameters()}
    save_tensors(partial / WEIGHTS, weights)
    config = _config(model)
    write_json(partial / "config.json", config)
    if model.config.network.causal:
        generation = {key: config[key] for key in ("bos_token_id", "pad_token_id")}
        stops = {"eos_token_id": config["stop_token_ids"]}
        write_json(partial / GENERATION_CONFIG, generation | stops)
    (partial / f"{_MODELING}.py").write_text(model_source(), "utf-8")
    write_tokenizer(model, partial)
    (partial / TRAINING_TOKENIZER).mkdir()
    model.vocabulary.save(partial / TRAINING_TOKENIZER)
    (partial / "README.md").write_text(model_card(model), "utf-8")
    partial.rename(out)


def _config(model: Model) -> dict[str, Any]:
    config = model.config
    is_causal = config.network.causal
    name = "DlmForCausalLM" if is_causal else "DlmForDiffusion"
    config_name = "DlmCausalConfig" if is_causal else "DlmConfig"
    auto = "AutoModelForCausalLM" if is_causal else "AutoModelForMaskedLM"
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


def _ledger(model: Model) -> dict[str, str]:
    """Return what the run spent, or nothing for a model that was moved out of its folder."""
    if model.config.imported_from:
        return {"Imported from": model.config.imported_from}
    try:
        run = RunFolder.around(model.folder)
        summary = run.summary()
    except UserError:
        return {}
    steps = run.steps_behind(model.folder)
    nlls = summary["val_nll_by_loops"]
    facts = {"Recipe": f"{summary['name']} at size {summary['size']}, seed {summary['seed']}"}
    if step_of(model.folder) is not None or model.config.best:
        # The run's last validation may be of another step, so none is shown.
        nlls = {}
    facts["Steps"] = f"{steps:,} of {summary['planned_steps']:,}"
    facts["Tokens"] = f"{steps * summary['tokens'] // max(summary['steps'], 1):,}"
    facts["Data fingerprint"] = summary["data_fingerprint"]
    kind = "a bound" if summary["val_nll_is_bound"] else "exact"
    return facts | {f"Validation NLL at S = {s} ({kind})": f"{nll:.4f}" for s, nll in nlls.items()}


def _example(model: Model) -> str:
    """Return the card's code, which asks for no more tokens than the row has room for."""
    config = model.config
    if config.layout == "fixed":
        prompt = 'tokenizer.mask_token, return_tensors="pt"'
        return f"ids = model.generate(**tokenizer({prompt}), steps=16)"
    new = f"max_new_tokens={min(32, max(1, config.length - 4))}"
    inputs = 'inputs = tokenizer("A", return_tensors="pt")'
    if config.layout == "chat":
        inputs = (
            'messages = [{"role": "user", "content": "Hello"}]\n'
            "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            'return_tensors="pt")'
        )
    how = "do_sample=True" if model.config.network.causal else "steps=16"
    return f"{inputs}\nids = model.generate(**inputs, {how}, {new})"


def _framing(model: Model) -> str:
    if adds_bos(model):
        return "The tokenizer puts BOS before each text, as in training."
    if model.config.layout == "prompted":
        return "`generate` puts training's newline after a prompt that lacks one."
    return "The tokenizer adds no token by itself."


def model_card(model: Model) -> str:
    config = model.config
    network = model.config.network
    loops = "none"
    if config.loops > 1:
        loops = f"layers {network.loop_start} to {network.loop_end - 1}, {config.loops} times"
    cost = f"{config.flops:.4g} ({config.convention}), with those of any teacher"
    if not config.flops_are_known:
        cost = f"unknown, and {config.flops:.4g} since it was imported"
    facts = {
        "Objective": config.objective["kind"],
        "Parameters": f"{sum(p.numel() for p in model.network.parameters()):,}",
        "Network": f"{network.layers} layers of width {network.width}, {config.length} tokens",
        "Loops": loops,
        "Training FLOPs": cost,
        **_ledger(model),
    }
    if config.needed_code:
        facts["Code whose package must be installed"] = ", ".join(config.needed_code)
    title = "A language model trained with dlm-pretrain"
    weights = "the evaluation average"
    if config.imported_from:
        title = "A language model converted by dlm-pretrain"
        weights = "those that were imported"
    rows = "".join(f"| {key} | {markdown_text(value)} |\n" for key, value in facts.items())
    return f"""\
---
library_name: transformers
tags: [dlm-pretrain]
---

# {title}

The weights are {weights}, in float32.

| | |
|---|---|
{rows}
```python
from transformers import AutoModel, AutoTokenizer

folder = "."  # Where this model lies, or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModel.from_pretrained(folder, trust_remote_code=True)
{_example(model)}
print(tokenizer.decode(ids[0]))
```

{model.noise.usage} `loops=` sets the loop count.
{_framing(model)} Training rows had the {config.layout} layout.
"""
