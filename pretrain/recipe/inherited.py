"""What a run takes from the model that `init_from` names, unless the user sets it."""

from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from pretrain.formats.model_config import find_model
from pretrain.formats.record import RunRecord, read_record
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import Layer, Setting
from pretrain.recipe.stored import recipe_of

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
        # A run with weights of its own does not need the model. For any other, the plan says so.
        record = read_record(out) if out else None
        return _as_recorded(record) if record else Inherited({})
    network = config.network
    values = {f"model.{field}": getattr(network, field) for field in SHAPE + _INITIALISATIONS}
    if not config.imported_from:
        values |= {"model.length": network.length} | _names_in_run(folder)
        if network.mlp_width == network.layer_shape.kind.usual_mlp_width(network.width):
            values["model.mlp_width"] = None
    if config.was_pretrained_elsewhere:
        values["preset"] = FOR_IMPORTS
    return Inherited(_layer(values, f"the model {init_from}"), config.was_pretrained_elsewhere)


def _as_recorded(record: RunRecord) -> Inherited:
    recipe = recipe_of(record)
    keys = (*SHAPE, *_INITIALISATIONS, "length")
    values = {f"model.{key}": getattr(recipe.model, key) for key in keys}
    values |= {"size": recipe.size, "preset": recipe.preset}
    was_imported = record.began_as_import or not record.flops_are_known
    return Inherited(_layer(values, "the run's record"), was_imported)


def _layer(values: dict[str, Any], origin: str) -> Layer:
    return {key: Setting(value, origin, explicit=False) for key, value in values.items()}


def _names_in_run(model: Path) -> dict[str, Any]:
    run = RunFolder.holding(model)
    summary = run.readable_summary() if run else {}
    return {key: summary[key] for key in ("size", "preset") if key in summary}
