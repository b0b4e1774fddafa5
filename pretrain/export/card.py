"""An export's README.md: what the model is, what it cost, and how to load it."""

from huggingface_hub import ModelCardData

from data_pipeline.console import markdown_text
from data_pipeline.errors import UserError
from pretrain.export.tokenizer import adds_bos
from pretrain.formats.families import Family
from pretrain.formats.run_folder import RunFolder, step_of
from pretrain.model import Model


def _ledger(model: Model) -> dict[str, str]:
    """Return what the run spent, or nothing for a model that was moved out of its folder."""
    if model.config.imported_from:
        return {}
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
    return f"{inputs}\nids = model.generate(**inputs, do_sample=True, {new})"


def _framing(model: Model) -> str:
    if adds_bos(model):
        return "The tokenizer puts BOS before each text, as in training."
    if model.config.layout == "prompted":
        return "`generate` puts training's newline after a prompt that lacks one."
    return "The tokenizer adds no token by itself."


def _usage(model: Model, family: Family | None) -> str:
    rows = f"Training rows had the {model.config.layout} layout."
    if family is not None:
        rows += " End each prompt with a newline." if model.config.layout == "prompted" else ""
        return (
            f"It has the layout of `{family.architecture}`, and loads as such a model does. {rows}"
        )
    return f"""\
```python
from transformers import AutoModel, AutoTokenizer

folder = "."  # Where this model lies, or its name on the hub.
tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
model = AutoModel.from_pretrained(folder, trust_remote_code=True)
{_example(model)}
print(tokenizer.decode(ids[0]))
```

{model.noise.usage} `loops=` sets the loop count.
{_framing(model)} {rows}"""


def model_card(model: Model, family: Family | None) -> str:
    """Without a `family`, the model has our own layout."""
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
    metadata = ModelCardData(
        base_model=config.base.name,
        license=config.base.licence,
        pipeline_tag="text-generation",
        library_name="transformers",
        tags=["dlm-pretrain"],
    )
    return f"""\
---
{metadata.to_yaml()}
---

# {title}

The weights are {weights}.

| | |
|---|---|
{rows}
{_usage(model, family)}
"""
