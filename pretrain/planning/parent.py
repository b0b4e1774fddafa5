"""Whether a run can go on from another run's checkpoint, and what it takes over."""

import logging
from contextlib import suppress
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.batches import Corpus
from pretrain.formats.checkpoint import INDEX, Index, Ledger, Parent, committed, read_index
from pretrain.formats.run_folder import RunFolder, step_of
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import is_plugin
from pretrain.recipe.precedence import IMPLIED_BY_OLDER_RECIPES
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences_by_key, read_resolved, without_seeds
from pretrain.row_order import Position

logger = logging.getLogger(__name__)

# With any other key, the stored state or the position in the data would mean something else.
_MAY_CHANGE = (
    "batch.size",
    "budget.epochs",
    "budget.flops",
    "budget.steps",
    "budget.tokens",
    "ema.",
    "loop.",
    "model.dropout",
    "objective.",
    "optimizer.",
    "seed",
    "teacher.",
    "validation.",
)
_METHOD = ("objective.", "loop.", "batch.size")


def recipe_to_continue(source: Path, out: Path | None) -> Path:
    """The parent's settings. A run that has begun has them too, so it outlives its parent."""
    if out is not None and committed(RunFolder(out).checkpoints):
        file = RunFolder(out).recipe_file
    else:
        file = _recipe_file(source, checkpoint=_checkpoint_in(source)[0])
    stored = read_resolved(file)
    for recipe in filter(None, (stored, stored.teacher)):
        if is_plugin(recipe.objective.kind):
            raise UserError(
                f"{file} would import {recipe.objective.kind}; if you trust that, "
                f"pass --recipe {file}"
            )
    return file


def begun_continuation(source: Path, root: Path) -> Path | None:
    """The run in `root` that goes on from `source`, if that is no longer there to name it."""
    if (source / INDEX).is_file() or committed(RunFolder(source).checkpoints):
        return None
    found = []
    for file in sorted(root.glob("*/recipe.toml")):
        with suppress(UserError):
            parent = RunFolder(file.parent).summary()["parent"]
            if parent and Path(parent["source"]).resolve() == source.resolve():
                found.append(file.parent)
    if len(found) > 1:
        names = " and ".join(map(str, found))
        raise UserError(f"{source} is gone, and {names} both continue it; name one with --out")
    return found[0] if found else None


def begun_from_model(model: Path, root: Path, name: str) -> Path | None:
    """The run of that name in `root` that began with a model which is no longer there."""
    if model.exists():
        return None
    found = []
    for file in sorted(root.glob("*/recipe.toml")):
        with suppress(UserError):
            recipe = read_resolved(file)
            if recipe.name == name and Path(recipe.init_from or "").resolve() == model.resolve():
                found.append(file.parent)
    return found[0] if len(found) == 1 else None


def recipe_of_parent(recipe: Recipe) -> Recipe:
    """The settings of the run that `continue_from` names."""
    assert recipe.continue_from is not None
    source = Path(recipe.continue_from)
    return read_resolved(_recipe_file(source, checkpoint=_checkpoint_in(source)[0]))


def read_parent(recipe: Recipe, corpus: Corpus | None) -> tuple[Parent, Position | None]:
    """The checkpoint that `continue_from` names, and the position of the run that goes on there."""
    assert recipe.continue_from is not None
    source = Path(recipe.continue_from)
    checkpoint, index = _checkpoint_in(source)
    earlier = read_resolved(_recipe_file(source, checkpoint))
    origin = index.origin
    budget = index.budget
    if origin is None or budget is None:
        raise _undescribed(checkpoint)
    as_before = corpus
    if corpus is not None and len(corpus.folders) == len(earlier.data.folders) > 1:
        as_before = corpus.reweighted(earlier.data.weights)
    if as_before is not None and as_before.fingerprint != origin.data_fingerprint:
        data = ", ".join(earlier.data.folders) or "the built-in corpus"
        raise UserError(
            f"{source} was trained on other data ({data}), and "
            "continue_from keeps its place in that; give the same folders in the same order, with "
            "any weights. init_from takes a model to new data"
        )
    _check_settings(earlier, recipe, name=str(source))
    changed = {key for key in differences_by_key(earlier, recipe) if key.startswith(_METHOD)}
    if _ended_before_the_loops(earlier, index.ledger, recipe):
        changed = {key for key in changed if not key.startswith("loop.")}
    has_new_weights = corpus is not None and corpus.fingerprint != origin.data_fingerprint
    if has_new_weights:
        logger.info("changed from %s: data.weights were %s", source, earlier.data.weights)
        changed.add("data.weights")
    if origin.parent:
        changed.update(origin.parent.changed_keys)
    parent = Parent(
        source=recipe.continue_from,
        checkpoint=str(checkpoint),
        weights_sha256=index.weights_sha256,
        step=index.ledger.step,
        flops=index.ledger.flops,
        inherited_flops=budget.inherited_flops,
        initial_weights_sha256=origin.initial_weights_sha256,
        flops_are_known=budget.flops_are_known,
        history=_history(earlier, index),
        changed_keys=sorted(changed),
        rows=rows_behind(index.ledger.step, batch_size=earlier.batch.size, parent=origin.parent),
        loops_have_begun=earlier.loop.begin == recipe.loop.begin and _has_looped(earlier, index),
    )
    turns = has_new_weights or recipe.seed != earlier.seed
    if not turns and recipe.batch.size == earlier.batch.size:
        return parent, origin.position
    position = (origin.position or Position(seed=earlier.seed)).model_copy(deep=True)
    position.row += parent.step * earlier.batch.size
    if turns and as_before is not None:
        position.turns.append(as_before.turn_at(position, seed=recipe.seed))
    # So that the first step of this run reads the row after the parent's last.
    position.row -= parent.step * recipe.batch.size
    return parent, position


def history_today(parent: Parent) -> str:
    """Made again while the checkpoint is there, since version 0.2.0 knew fewer keys."""
    checkpoint = Path(parent.checkpoint)
    with suppress(UserError, OSError):
        index = read_index(checkpoint)
        if index.weights_sha256 == parent.weights_sha256 and index.origin and index.budget:
            return _history(read_resolved(_recipe_file(checkpoint, checkpoint)), index)
    return parent.history


def _history(earlier: Recipe, index: Index) -> str:
    """It is equal for parents that differ in their seed alone, in whichever release they ran."""
    assert index.origin is not None
    assert index.budget is not None
    settings = without_seeds(earlier)
    for key, value in IMPLIED_BY_OLDER_RECIPES.items():
        if settings[key] == value:
            del settings[key]
    before = index.origin.parent and history_today(index.origin.parent)
    place = _place_in_run(index, planned_steps=index.budget.planned_steps)
    return fingerprint([settings, before, place])


def _has_looped(earlier: Recipe, index: Index) -> bool:
    """Whether a parent whose loops begin late has come that far."""
    if not earlier.loop.begins_late or index.origin is None or index.budget is None:
        return False
    if index.origin.parent and index.origin.parent.loops_have_begun:
        return True
    if earlier.budget.flops is None:
        return index.ledger.step > earlier.loop.begin * index.budget.planned_steps
    inherited = index.budget.inherited_flops
    return index.ledger.flops - inherited > earlier.loop.begin * (earlier.budget.flops - inherited)


def _ended_before_the_loops(earlier: Recipe, ledger: Ledger, recipe: Recipe) -> bool:
    """Whether the parent's steps are those that a run whose loops begin late would take itself."""
    if not (earlier.loop.starts_plain and recipe.loop.starts_plain) or earlier.loop.max > 1:
        return False
    steps = recipe.budget.steps or ledger.step * (recipe.budget.flops or 0) / ledger.flops
    return ledger.step - 1 < recipe.loop.begin * steps


def rows_behind(step: int, *, batch_size: int, parent: Parent | None) -> int:
    """Those that a run has read by the end of a step, with its parent's."""
    if parent is None or parent.rows is None:
        return step * batch_size
    return parent.rows + (step - parent.step) * batch_size


def _recipe_file(source: Path, checkpoint: Path) -> Path:
    """A run that is named gives its own, since it may prune the checkpoint at any time."""
    for run in filter(
        None, (RunFolder(source), RunFolder(checkpoint), RunFolder.holding(checkpoint))
    ):
        if run.recipe_file.is_file():
            return run.recipe_file
    raise _undescribed(checkpoint)


def _undescribed(checkpoint: Path) -> UserError:
    return UserError(
        f"{checkpoint} does not say how it was trained; copy its run's recipe.toml and "
        "summary.json into it"
    )


def _newest_in(run: RunFolder) -> tuple[Path, Index] | None:
    """Of a run that has diverged, the newest from before that."""
    while checkpoints := committed(run.checkpoints):
        try:
            newest = (checkpoints[0], read_index(checkpoints[0]))
            if not run.readable_summary().get("diverged"):
                return newest
            everyone = ((each, read_index(each)) for each in checkpoints)
            return next((each for each in everyone if each[1].ledger.is_healthy), newest)
        except FileNotFoundError:
            # Unless a live run has just pruned it, it is damaged.
            if checkpoints == committed(run.checkpoints):
                raise
    return None


def _checkpoint_in(source: Path) -> tuple[Path, Index]:
    if (source / INDEX).is_file():
        return source, read_index(source)
    if newest := _newest_in(RunFolder(source)):
        return newest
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
    refused += [
        f"loop.{key} was {str(value).lower()}, and is not now"
        for key, value in recipe.loop.lacking_for(earlier.loop).items()
    ]
    if refused:
        listing = "".join(f"\n  {text}" for text in refused)
        raise UserError(
            f"continue_from needs the network and the optimizer of {name}. Leave out "
            f"--recipe to take all its settings, or restore these:{listing}"
        )
    if changes:
        logger.info("changed from %s: %s", name, "; ".join(changes.values()))
