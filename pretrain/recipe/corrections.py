"""A run that began before its shipped recipe was corrected goes on as it began."""

import logging
from collections.abc import Set

from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences, differences_by_key, read_resolved

logger = logging.getLogger(__name__)


def resolve_for_folder(
    folder: RunFolder, flags: RunFlags, ranks: int | None, flops: int | None = None
) -> tuple[Recipe, DeepSpeedFile]:
    """As `resolve`, unless the folder holds the run that these flags meant before a correction."""
    recipe, deepspeed = resolve(flags, ranks, flops)
    changes = _changes(folder, recipe)
    if not changes:
        return recipe, deepspeed
    released, _ = resolve(flags, ranks, flops, corrected=False)
    if _changes(folder, released):
        return recipe, deepspeed
    logger.warning(
        "%s was begun before the recipe %s was corrected (%s). It goes on under its stored "
        "settings; choose another --out for the corrected recipe",
        folder.path,
        recipe.name,
        "; ".join(changes),
    )
    return released, deepspeed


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


def _changes(folder: RunFolder, recipe: Recipe) -> list[str]:
    if folder.recipe_file.is_file() and folder.has_begun:
        return differences(read_resolved(folder.recipe_file), recipe)
    if recipe.teacher is not None:
        return _changes(folder.teacher, recipe.teacher)
    return []
