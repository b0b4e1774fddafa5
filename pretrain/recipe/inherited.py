"""What a run takes from the model that `init_from` names, unless the user sets it."""

from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from pretrain.formats.model_config import find_model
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


def inherited(init_from: Path, out: Path | None) -> Layer:
    """The model's shape, with the size and the preset of its run. `out` is the new run's folder."""
    try:
        folder, config = find_model(init_from)
    except (UserError, OSError):
        # A run that has a checkpoint does not need the model. For any other, the plan says so.
        run = RunFolder(out) if out else None
        return _as_recorded(run) if run and run.recipe_file.is_file() else {}
    network = config.network
    values = {f"model.{field}": getattr(network, field) for field in SHAPE + _INITIALISATIONS}
    has_usual_mlp = network.mlp_width == network.block_shape.kind.usual_mlp_width(network.width)
    if has_usual_mlp and not config.imported_from:
        values["model.mlp_width"] = None
    if network.positions in ("learned", "sudoku"):
        values["model.length"] = network.length
    values |= {"preset": FOR_IMPORTS} if config.imported_from else _names_in_run(folder)
    origin = f"the model {init_from}"
    return {key: Setting(value, origin, explicit=False) for key, value in values.items()}


def _as_recorded(run: RunFolder) -> Layer:
    recipe = read_resolved(run.recipe_file)
    values = {f"model.{key}": getattr(recipe.model, key) for key in SHAPE + _INITIALISATIONS}
    values |= {"size": recipe.size, "preset": recipe.preset}
    origin = str(run.recipe_file)
    return {key: Setting(value, origin, explicit=False) for key, value in values.items()}


def _names_in_run(model: Path) -> dict[str, Any]:
    run = RunFolder.holding(model)
    summary = run.readable_summary() if run else {}
    return {key: summary[key] for key in ("size", "preset") if key in summary}
