"""Whether a run can go on from another run's checkpoint, and what it takes over."""

import logging
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.batches import Corpus
from pretrain.formats.checkpoint import INDEX, Index, Origin, Parent, committed, read_index
from pretrain.formats.run_folder import RunFolder, step_of
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import is_plugin
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences_by_key, read_resolved, without_seeds

logger = logging.getLogger(__name__)

# With any other key, the stored state or the position in the data would mean something else.
_MAY_CHANGE = (
    "budget.flops",
    "budget.steps",
    "ema.",
    "loop.",
    "model.dropout",
    "objective.",
    "optimizer.",
    "teacher.",
    "validation.",
)
_METHOD = ("objective.", "loop.")


def recipe_to_continue(source: Path, out: Path | None) -> Path:
    """The parent's settings. A run that has begun has them too, so it outlives its parent."""
    if out is not None and committed(RunFolder(out).checkpoints):
        file = RunFolder(out).recipe_file
    else:
        file = RunFolder.around(_checkpoint_in(source)).recipe_file
    stored = read_resolved(file)
    for recipe in filter(None, (stored, stored.teacher)):
        if is_plugin(recipe.objective.kind):
            raise UserError(
                f"{file} would import {recipe.objective.kind}; if you trust that, "
                f"pass --recipe {file}"
            )
    return file


def read_parent(recipe: Recipe, corpus: Corpus | None) -> tuple[Parent, Origin]:
    """The checkpoint that `continue_from` names, and what its own run began with."""
    assert recipe.continue_from is not None
    checkpoint = _checkpoint_in(Path(recipe.continue_from))
    run = RunFolder.around(checkpoint)
    summary = run.summary()
    origin = Origin.model_validate(summary)
    index = read_index(checkpoint)
    earlier = read_resolved(run.recipe_file)
    if corpus is not None and corpus.fingerprint != origin.data_fingerprint:
        raise UserError(
            f"{run.path} was trained on other data ({', '.join(summary['data'])}), and "
            "continue_from keeps its place in that; init_from takes a model to new data"
        )
    _check_settings(earlier, recipe, name=str(run.path))
    changed = {key for key in differences_by_key(earlier, recipe) if key.startswith(_METHOD)}
    if origin.parent:
        changed.update(origin.parent.changed_keys)
    history = [
        without_seeds(earlier),
        origin.parent.history if origin.parent else None,
        _place_in_run(index, planned_steps=summary["planned_steps"]),
    ]
    parent = Parent(
        source=recipe.continue_from,
        checkpoint=str(checkpoint),
        weights_sha256=index.weights_sha256,
        step=index.ledger.step,
        flops=index.ledger.flops,
        inherited_flops=summary["inherited_flops"],
        initial_weights_sha256=origin.initial_weights_sha256,
        flops_are_known=summary.get("flops_are_known", True),
        history=fingerprint(history),
        changed_keys=sorted(changed),
    )
    return parent, origin


def _checkpoint_in(source: Path) -> Path:
    if (source / INDEX).is_file():
        return source
    if newest := committed(RunFolder(source).checkpoints):
        return newest[0]
    if not source.exists():
        raise UserError(f"continue_from names {source}, which does not exist")
    if step_of(source) is not None or source.name == "model":
        raise UserError(
            f"{source} is a model, without the optimizer's state; name its run or a checkpoint, "
            "or use init_from. checkpoint.branch_points keeps checkpoints to continue from"
        )
    raise UserError(f"{source} has no checkpoint to continue from")


def _place_in_run(index: Index, planned_steps: int) -> str:
    """Named alike for all seeds, whose steps differ if the network is looped."""
    if index.branch_point is not None:
        return f"share {index.branch_point}"
    return "end" if index.ledger.step == planned_steps else f"step {index.ledger.step}"


def _check_settings(earlier: Recipe, recipe: Recipe, name: str) -> None:
    if isinstance(recipe.objective, Distillation):
        raise UserError(
            f"the rounds of {recipe.name} are shares of its budget, so it cannot be continued; "
            "start a new distillation with init_from"
        )
    changes = differences_by_key(earlier, recipe)
    refused = [
        text
        for key, text in changes.items()
        if key == "optimizer.kind" or not key.startswith(_MAY_CHANGE)
    ]
    # The parent's settings hide those of another size or preset, so only the label would change.
    for key in ("size", "preset"):
        if getattr(earlier, key) != getattr(recipe, key):
            refused.append(f"{key} was {getattr(earlier, key)}, and is now {getattr(recipe, key)}")
    if earlier.objective.noise != recipe.objective.noise:
        refused.append(
            f"the noise was {earlier.objective.noise}, and is now {recipe.objective.noise}"
        )
    if refused:
        listing = "".join(f"\n  {text}" for text in refused)
        raise UserError(
            f"continue_from needs the network, batch, seed and optimizer of {name}. Leave out "
            f"--recipe to take all its settings, or restore these:{listing}"
        )
    if earlier.loop.max == 1 < recipe.loop.max and recipe.loop.start == 0:
        logger.warning(
            "%s had no loop, and this run loops from its first layer; loop.start and loop.layers "
            "choose the block",
            name,
        )
    if changes:
        logger.info("changed from %s: %s", name, "; ".join(changes.values()))
