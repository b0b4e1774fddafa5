"""A run that began before a default was corrected goes on as it began, by the same command."""

import logging
from collections.abc import Set
from dataclasses import replace

from pretrain.formats.run_folder import RunFolder
from pretrain.objectives.stand_ins import is_plugin
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.precedence import Setting, recipe_layers
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences_by_key, read_resolved

logger = logging.getLogger(__name__)

# What a release gave a run that did not set these keys.
_EARLIER_DEFAULTS: dict[str, object] = {
    "objective.anchor": "jsd",
    "objective.anchor_rows": "split",
}
_EARLIER_PLUGIN_DEFAULTS = {"objective.times": "uniform"}


def resolve_for_folder(
    folder: RunFolder, flags: RunFlags, ranks: int | None, flops: int | None = None
) -> tuple[Recipe, DeepSpeedFile]:
    """As `resolve`, unless the folder holds the run that these flags meant before a correction."""
    recipe, deepspeed = resolve(flags, ranks, flops)
    changes = _changes(folder, recipe)
    if not changes or changes.keys() & _chosen_keys(flags):
        return recipe, deepspeed
    defaults = _earlier_defaults(recipe)
    if not changes.keys() <= defaults.keys():
        return recipe, deepspeed
    earlier = {key: Setting(defaults[key], str(folder.recipe_file)) for key in changes}
    released, _ = resolve(replace(flags, settings=flags.settings | earlier), ranks, flops)
    if _changes(folder, released):
        return recipe, deepspeed
    logger.warning(
        "%s was begun before the recipe %s was corrected (%s). It goes on under its stored "
        "settings; choose another --out for the corrected recipe",
        folder.path,
        recipe.name,
        "; ".join(changes.values()),
    )
    return released, deepspeed


def _earlier_defaults(recipe: Recipe) -> dict[str, object]:
    own = _EARLIER_DEFAULTS | (_EARLIER_PLUGIN_DEFAULTS if is_plugin(recipe.objective.kind) else {})
    teachers = _earlier_defaults(recipe.teacher) if recipe.teacher else {}
    return own | {f"teacher.{key}": value for key, value in teachers.items()}


def _chosen_keys(flags: RunFlags) -> set[str]:
    layers = [*recipe_layers(flags.recipe), flags.layer()]
    return {key for layer in layers for key, setting in layer.items() if setting.explicit}


def as_begun(folder: RunFolder, recipe: Recipe, corrected: Set[str]) -> Recipe:
    """The folder's own settings, if they differ only in keys that a sweep has corrected since."""
    if not (corrected and folder.recipe_file.is_file() and folder.has_begun):
        return recipe
    stored = read_resolved(folder.recipe_file)
    changes = differences_by_key(stored, recipe)
    if not changes or not changes.keys() <= corrected:
        return recipe
    logger.warning(
        "%s was begun before its sweep was corrected (%s). It goes on under its stored settings; "
        "choose another --out for the corrected sweep",
        folder.path,
        "; ".join(changes.values()),
    )
    operational = {
        table: getattr(recipe, table) for table in ("data", "checkpoint", "log", "engine")
    }
    return stored.model_copy(update=operational)


def _changes(folder: RunFolder, recipe: Recipe) -> dict[str, str]:
    """By key. Nothing for a folder that holds no run of this name."""
    if folder.recipe_file.is_file() and folder.has_begun:
        stored = read_resolved(folder.recipe_file)
        return differences_by_key(stored, recipe) if stored.name == recipe.name else {}
    if recipe.teacher is None:
        return {}
    changes = _changes(folder.teacher, recipe.teacher)
    return {f"teacher.{key}": text for key, text in changes.items()}
