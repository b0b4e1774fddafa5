"""RUN/best: the averaged weights of the lowest validation NLL so far.

The folder says itself how good it is. After a kill it may be ahead of the last checkpoint.
"""

import shutil
from functools import partial

from pretrain.formats.checkpoint import Checkpoint
from pretrain.formats.model_folder import (
    Best,
    best_so_far,
    finish_saving,
    read_model_config,
    save_model,
)
from pretrain.formats.run_folder import WEIGHTS, RunFolder
from pretrain.planning.plan import Plan


def is_scored_as_before(plan: Plan, checkpoint: Checkpoint) -> bool:
    """Say whether the validations behind a parent's checkpoint are those of this run's method."""
    record = checkpoint.index.record
    if plan.parent is None or plan.parent.changed_keys or record is None:
        return False
    return record.recipe["validation"]["rows"] == plan.recipe.validation.rows


def take_over_best(folder: RunFolder, plan: Plan, parent: RunFolder | None) -> Best | None:
    """Return the best at a job's start. A run that goes on as its parent did gets the parent's."""
    finish_saving(folder.best)
    inherited = best_so_far(parent) if parent else None
    if parent and plan.parent and inherited and inherited.step <= plan.parent.step:
        config = read_model_config(parent.best)
        copy = partial(shutil.copyfile, parent.best / WEIGHTS)
        save_model(folder.best, config, copy, tokenizer_folder=plan.data.folders[0])
    return best_so_far(folder)
