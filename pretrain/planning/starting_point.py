"""Where a run starts: after which checkpoint, and at which row of the data.

A run that has begun keeps the start that it recorded, whatever has become of the runs before it.
"""

import logging
from pathlib import Path

from pretrain.batches import Corpus
from pretrain.formats.checkpoint import (
    INDEX,
    Origin,
    Parent,
    committed,
    read_index,
    readable_indices,
)
from pretrain.formats.model_config import find_model, is_imported
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.parent import read_parent
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved
from pretrain.row_order import Position, Turn

logger = logging.getLogger(__name__)


def recorded_origin(run: RunFolder | None) -> Origin | None:
    """None until the run has begun. One whose origin is lost has only the defaults."""
    if run is None:
        return None
    if summary := run.readable_summary():
        return Origin.model_validate(summary)
    for _, index in readable_indices(committed(run.checkpoints)):
        return index.origin or Origin(data_fingerprint="", initial_weights_sha256=None)
    return None


def earlier_origin(recipe: Recipe, run: RunFolder | None) -> Origin | None:
    """What the run, its teacher or its parent began with. It goes on with the same rows."""
    origin = recorded_origin(run) or recorded_origin(run.teacher if run else None)
    if origin is None and recipe.continue_from:
        source = Path(recipe.continue_from)
        is_checkpoint = (source / INDEX).is_file()
        origin = read_index(source).origin if is_checkpoint else recorded_origin(RunFolder(source))
    return origin


def starting_point(
    recipe: Recipe, corpus: Corpus | None, run: RunFolder | None, after_teacher: Position | None
) -> tuple[Position | None, Parent | None]:
    recorded = recorded_origin(run)
    if recipe.continue_from:
        # Until it has a checkpoint of its own, a run needs one that its parent still has.
        stands_alone = run is not None and (run.finished or committed(run.checkpoints))
        begun_from = recorded.parent.source if recorded and recorded.parent else None
        # A relative path reads differently once the folders have moved.
        is_gone = begun_from is not None and not Path(recipe.continue_from).exists()
        if stands_alone and recorded and (begun_from == recipe.continue_from or is_gone):
            return recorded.position, recorded.parent
        parent, position = read_parent(recipe, corpus)
        return position, parent
    if recorded is not None:
        return recorded.position, None
    position = after_teacher
    if recipe.init_from and corpus is not None:
        position = _position_after_model(find_model(recipe.init_from)[0], corpus)
    if position is None and len(recipe.data.folders) > 1:
        first = Turn(row=0, seed=recipe.seed, taken=[0] * len(recipe.data.folders))
        position = Position(seed=recipe.seed, turns=[first])
    return position, None


def position_after(recipe: Recipe, start: Position | None, steps: int) -> Position:
    start = start or Position(seed=recipe.seed)
    return start.model_copy(update={"row": start.row + steps * recipe.batch.size})


def _position_after_model(model: Path, corpus: Corpus) -> Position | None:
    """Past the rows that the model saw. None if those are not rows of this corpus."""
    if is_imported(model):
        return None
    run = RunFolder.holding(model)
    if run is None or not run.readable_summary():
        logger.info("%s lies in no run's folder, so any rows that it saw may come again", model)
        return None
    origin = Origin.model_validate(run.summary())
    earlier = read_resolved(run.recipe_file)
    if origin.data_fingerprint != corpus.fingerprint or earlier.model.length != corpus.length:
        return None
    return position_after(earlier, origin.position, steps=run.steps_behind(model))
