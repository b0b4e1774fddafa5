"""What a run takes from the model that `init_from` names, unless the user sets it."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from pretrain.formats.checkpoint import committed
from pretrain.formats.model_config import ModelConfig, find_model, read_model_config
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import Layer, Setting
from pretrain.recipe.stored import read_resolved

# The fields of a network that decide which tensors it has, and what they mean.
SHAPE = (
    "layers",
    "width",
    "heads",
    "kv_heads",
    "head_width",
    "mlp_width",
    "block",
    "tie_embeddings",
    "attention_bias",
    "qk_norm",
    "norm_eps",
    "positions",
    "rope_base",
    "rope_scaling",
)
# These change nothing once weights are loaded, but the size's own may not go with the shape.
_INITIALISATIONS = ("local_init", "neighbour_init", "unit_init")
FOR_IMPORTS = "finetune"


class Inherited(NamedTuple):
    settings: Layer
    was_pretrained_elsewhere: bool = False


def inherited(init_from: Path, out: Path | None) -> Inherited:
    """The model's shape, with the size and the preset of its run. `out` is the new run's folder."""
    try:
        folder, config = find_model(init_from)
    except (UserError, OSError):
        # A run that has a checkpoint does not need the model. For any other, the plan says so.
        run = RunFolder(out) if out else None
        return _as_recorded(run) if run and run.recipe_file.is_file() else Inherited({})
    network = config.network
    values = {f"model.{field}": getattr(network, field) for field in SHAPE + _INITIALISATIONS}
    if not config.imported_from:
        values |= {"model.length": network.length} | _names_in_run(folder)
        if network.mlp_width == network.layer_shape.kind.usual_mlp_width(network.width):
            values["model.mlp_width"] = None
    if config.was_pretrained_elsewhere:
        values["preset"] = FOR_IMPORTS
    return Inherited(_layer(values, f"the model {init_from}"), config.was_pretrained_elsewhere)


def _as_recorded(run: RunFolder) -> Inherited:
    recipe = read_resolved(run.recipe_file)
    keys = (*SHAPE, *_INITIALISATIONS, "length")
    values = {f"model.{key}": getattr(recipe.model, key) for key in keys}
    values |= {"size": recipe.size, "preset": recipe.preset}
    own = own_model_config(run)
    return Inherited(
        _layer(values, str(run.recipe_file)), bool(own and own.was_pretrained_elsewhere)
    )


def _layer(values: dict[str, Any], origin: str) -> Layer:
    return {key: Setting(value, origin, explicit=False) for key, value in values.items()}


def _names_in_run(model: Path) -> dict[str, Any]:
    run = RunFolder.holding(model)
    summary = run.readable_summary() if run else {}
    return {key: summary[key] for key in ("size", "preset") if key in summary}


def own_model_config(run: RunFolder) -> ModelConfig | None:
    """Of the run's model, or else of its newest sound checkpoint."""
    for folder in (run.model, *committed(run.checkpoints)):
        with suppress(UserError, FileNotFoundError):
            return read_model_config(folder)
    return None
