"""A resolved recipe as a run stores it, and the settings in which two recipes differ."""

from decimal import Decimal
from pathlib import Path
from typing import Any

import tomli_w

from data_pipeline.errors import UserError
from pretrain.formats import upgrade
from pretrain.formats.record import RunRecord
from pretrain.network.config import LAYER_KINDS
from pretrain.objectives.stand_ins import is_plugin
from pretrain.recipe.checking import FROM_STUDENT, validate
from pretrain.recipe.precedence import (
    ALWAYS_STORED,
    Layer,
    flatten,
    layer_of,
    read_toml,
    recipe_layers,
)
from pretrain.recipe.schema import Recipe

# These change how a run is carried out or watched, so a resumed run may change them. The data and
# the initial model are compared by their fingerprints, wherever they lie.
_OPERATIONAL = (
    "name",
    "size",
    "preset",
    "deterministic",
    "validation.count",
    "data.folders",
    "data.weights",
    "data.trained_on",
    "batch.micro",
    "batch.accumulation",
    "batch.micro_tokens",
    "model.vocab",
    "validation.samples",
    "init_from",
    "continue_from",
    "objective.teacher",
    "checkpoint",
    "log",
    "engine",
)


def to_tables(recipe: Recipe) -> dict[str, Any]:
    """Return the recipe as recipe.toml and the run's record hold it."""
    values = recipe.model_dump(mode="json", exclude_none=True)
    if is_plugin(recipe.objective.kind):
        values["objective"]["noise"] = recipe.objective.noise
    if recipe.optimizer.warmup_steps is not None:
        del values["optimizer"]["warmup"]
    if recipe.teacher is not None:
        teacher = to_tables(recipe.teacher)
        values["teacher"] = {
            table: teacher[table] for table in teacher if table not in FROM_STUDENT
        }
    return values


def _is_operational(key: str) -> bool:
    own = key.removeprefix("teacher.")
    table = own.partition(".")[0]
    return own in _OPERATIONAL or table in _OPERATIONAL


def to_toml(recipe: Recipe) -> str:
    return tomli_w.dumps(to_tables(recipe))


def read_resolved(path: Path) -> Recipe:
    """Read a run's recipe.toml. No preset is consulted, so a change to one cannot alter the run."""
    layer = recipe_layers(str(path.absolute()))[-1]
    if "extends" in read_toml(path):
        raise UserError(
            f"{path} extends another file, so it is not as its run wrote it; restore it"
        )
    return _stored_recipe(layer, origin=str(path))


def recipe_of(record: RunRecord) -> Recipe:
    """Return the recipe that a run began with."""
    origin = "the run's recipe.toml"
    values = flatten(upgrade.recipe(record.recipe))
    return _stored_recipe(layer_of(values, origin, explicit=True), origin)


def _stored_recipe(layer: Layer, origin: str) -> Recipe:
    """Check a stored recipe. A plug-in is not imported, and its objective is a stand-in."""
    if missing := [key for key in (*ALWAYS_STORED, "budget.convention") if key not in layer]:
        raise UserError(f"{origin} is damaged: it has no {missing[0]}; restore it")
    return validate(layer, trusted=False)


def result_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that decide the result, by dotted key."""
    values = flatten(to_tables(recipe))
    for prefix, own in (("", recipe), ("teacher.", recipe.teacher)):
        if own is None:
            continue
        # A plug-in's stand-in has only the keys that were stored, and no times mean uniform ones.
        if is_plugin(own.objective.kind) and values.get(f"{prefix}objective.times") == "uniform":
            del values[f"{prefix}objective.times"]
        if own.model.mlp_width == LAYER_KINDS[own.model.block].usual_mlp_width(own.model.width):
            del values[f"{prefix}model.mlp_width"]
    # A run that has begun without the key cuts its long documents.
    if values.get("data.overlong") == "cut":
        del values["data.overlong"]
    return {key: value for key, value in values.items() if not _is_operational(key)}


def without_seeds(recipe: Recipe) -> dict[str, Any]:
    settings = result_settings(recipe)
    return {key: value for key, value in settings.items() if key not in ("seed", "teacher.seed")}


def _shown(key: str, settings: dict[str, Any]) -> str:
    value = settings.get(key, "unset")
    if key.endswith("budget.flops") and key in settings:
        return f"{Decimal(value).normalize():e}".replace("e+", "e")
    return str(value)


def differences(before: Recipe, now: Recipe) -> dict[str, str]:
    """Describe each change that bears on the result, by its key."""
    old = result_settings(before)
    new = result_settings(now)
    return {
        key: f"{key} was {_shown(key, old)}, and is now {_shown(key, new)}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    }
