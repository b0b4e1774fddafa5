"""Whether a run can go on from another run's checkpoint, and what it takes over."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint
from pretrain.data.batches import Corpus
from pretrain.data.row_order import DataPosition, Reshuffle
from pretrain.formats import upgrade
from pretrain.formats.checkpoint import Index, Ledger, read_index
from pretrain.formats.record import Lineage, Parent, RunRecord, read_record
from pretrain.formats.run_folder import INDEX, RunFolder, committed, step_of
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.stand_ins import is_plugin
from pretrain.planning.initial_model import position_after
from pretrain.recipe.precedence import assignment_layer
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import differences, read_resolved, recipe_of, without_seeds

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
# For a last phase on long rows.
_MAY_RISE = ("length", "rope_base")
_METHOD = ("objective.", "loop.", "batch.size", "model.length", "model.rope_base")


@dataclass(frozen=True)
class Source:
    """The checkpoint that `continue_from` names, with the record and the recipe of its run."""

    path: Path
    checkpoint: Path
    index: Index
    record: RunRecord
    recipe: Recipe


def read_source(path: Path) -> Source:
    checkpoint, index = checkpoint_in(path)
    record = index.record or read_record(path)
    assert record is not None
    return Source(path, checkpoint, index, record, recipe_of(record))


def default_recipe(assignments: Sequence[str], out: Path | None) -> str:
    """Return the recipe of a command without --recipe. With `continue_from`, it is the parent's.

    A run that has a checkpoint has those settings too, and so outlives its parent.
    """
    setting = assignment_layer(assignments).get("continue_from")
    if setting is None:
        return "loopmdm"
    source = Path(str(setting.value)).expanduser()
    if out is not None and committed(RunFolder(out).checkpoints):
        file = RunFolder(out).recipe_file
    else:
        checkpoint = read_source(source).checkpoint
        # A run that is named gives its own file, since it may prune the checkpoint at any time.
        folders = (RunFolder(source), RunFolder(checkpoint), RunFolder.holding(checkpoint))
        files = [folder.recipe_file for folder in folders if folder]
        file = next(filter(Path.is_file, files), files[0])
    stored = read_resolved(file)
    for recipe in filter(None, (stored, stored.teacher)):
        kinds = [recipe.objective.kind, *(own["kind"] for own in (recipe.modules or {}).values())]
        for kind in filter(is_plugin, map(str, kinds)):
            raise UserError(f"{file} would import {kind}; if you trust that, pass --recipe {file}")
    return str(file)


def lineage_after(source: Source, recipe: Recipe, corpus: Corpus | None) -> Lineage:
    """Return the lineage of a run that continues `source`, or refuse the run."""
    earlier = source.recipe
    record = source.record
    ledger = source.index.ledger
    as_before = _under_parents_weights(corpus, source)
    _check_settings(earlier, recipe, name=str(source.path))
    changed = {key for key in differences(earlier, recipe) if key.startswith(_METHOD)}
    if _ended_before_the_loops(earlier, ledger, recipe):
        changed = {key for key in changed if not key.startswith("loop.")}
    if earlier.objective.kind == "autoregressive" and _ended_before(
        recipe.objective.changes_at, ledger, recipe
    ):
        changed = {key for key in changed if not key.startswith("objective.")}
    has_new_weights = corpus is not None and corpus.fingerprint != record.data_fingerprint
    if has_new_weights:
        logger.info("changed from %s: data.weights were %s", source.path, earlier.data.weights)
        changed.add("data.weights")
    if record.parent:
        changed.update(record.parent.changed_keys)
    rows = record.rows_read(ledger.step, batch_size=earlier.batch.size)
    parent = Parent(
        source=str(source.path),
        checkpoint=str(source.checkpoint),
        weights_sha256=source.index.weights_sha256,
        step=ledger.step,
        flops=ledger.flops,
        history=_history(source),
        changed_keys=sorted(changed),
        rows=rows * earlier.model.length // recipe.model.length,
        loops_have_begun=earlier.loop.begin == recipe.loop.begin and _has_looped(source),
    )
    position = record.position
    reshuffles = has_new_weights or recipe.seed != earlier.seed
    if as_before and recipe.model.length != earlier.model.length:
        position = _position_in_longer_rows(source, as_before, recipe)
    elif reshuffles or recipe.batch.size != earlier.batch.size:
        position = (position or DataPosition(seed=earlier.seed)).model_copy(deep=True)
        position.row += parent.step * earlier.batch.size
        if reshuffles and as_before is not None:
            position.turns.append(as_before.reshuffle_at(position, seed=recipe.seed))
        # The first step of this run then reads the row after the parent's last.
        position.row -= parent.step * recipe.batch.size
    return Lineage.model_validate(dict(record) | {"parent": parent, "position": position})


def _position_in_longer_rows(source: Source, corpus: Corpus, recipe: Recipe) -> DataPosition:
    """Go on at the same share of each folder's epoch. Other rows have an order of their own."""
    earlier = source.recipe
    step = source.index.ledger.step
    end = position_after(earlier, source.record.position, steps=step)
    passes = corpus.with_length(earlier.model.length).passes(end)
    taken = np.rint(passes * corpus.row_counts("train")).astype(int).tolist()
    turn = Reshuffle(row=step * recipe.batch.size, seed=recipe.seed, taken=taken)
    return DataPosition(seed=end.seed, turns=[turn])


def _under_parents_weights(corpus: Corpus | None, source: Source) -> Corpus | None:
    """Return the corpus as the parent mixed it, or refuse it if it is other data."""
    data = source.recipe.data
    if corpus is not None and len(corpus.folders) == len(data.folders) > 1:
        corpus = corpus.reweighted(data.weights)
    if corpus is not None and corpus.fingerprint != source.record.data_fingerprint:
        raise UserError(
            f"{source.path} was trained on other data "
            f"({', '.join(data.folders) or 'the built-in corpus'}), and continue_from keeps its "
            "place in that; give the same folders in the same order, with any weights. init_from "
            "takes a model to new data"
        )
    return corpus


def current_history(parent: Parent) -> str:
    """Hash the parent again while its checkpoint exists, since a release may know more keys."""
    with suppress(UserError, OSError):
        source = read_source(Path(parent.checkpoint))
        if source.index.weights_sha256 == parent.weights_sha256:
            return _history(source)
    return parent.history


def _history(source: Source) -> str:
    """Return a hash that is equal for parents that differ in their seed alone."""
    index = source.index
    # The seeds of a looped network take different numbers of steps to the same place.
    if index.branch_point is not None:
        place = f"share {index.branch_point}"
    elif index.ledger.step == source.record.planned_steps:
        place = "end"
    else:
        place = f"step {index.ledger.step}"
    settings = upgrade.without_new_keys(without_seeds(source.recipe))
    grandparent = source.record.parent
    return fingerprint([settings, grandparent and current_history(grandparent), place])


def _has_looped(source: Source) -> bool:
    """Say whether a parent whose loops begin late has come that far."""
    loop = source.recipe.loop
    budget = source.recipe.budget
    ledger = source.index.ledger
    if not loop.begins_late:
        return False
    if source.record.parent and source.record.parent.loops_have_begun:
        return True
    if budget.flops is None:
        return ledger.step > loop.begin * source.record.planned_steps
    inherited = source.record.inherited_flops
    return ledger.flops - inherited > loop.begin * (budget.flops - inherited)


def _ended_before_the_loops(earlier: Recipe, ledger: Ledger, recipe: Recipe) -> bool:
    """Say whether the parent's steps are those that a run with late loops would take itself."""
    if not (earlier.loop.starts_plain and recipe.loop.starts_plain) or earlier.loop.max > 1:
        return False
    return _ended_before(recipe.loop.begin, ledger, recipe)


def _ended_before(share: float | None, ledger: Ledger, recipe: Recipe) -> bool:
    steps = recipe.budget.steps or ledger.step * (recipe.budget.flops or 0) / ledger.flops
    return share is not None and ledger.step - 1 < share * steps


def _newest_in(run: RunFolder) -> tuple[Path, Index] | None:
    """Return a run's newest checkpoint, or the newest healthy one if it has diverged."""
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


def checkpoint_in(source: Path) -> tuple[Path, Index]:
    """Return the checkpoint that `continue_from` names, which may be a run."""
    if (source / INDEX).is_file():
        return source, read_index(source)
    if newest := _newest_in(RunFolder(source)):
        return newest
    if not source.exists():
        raise UserError(
            f"continue_from names {source}, which does not exist; to resume a run that has "
            "continued it, name that run with --out"
        )
    if step_of(source) is not None or source.name == "model":
        raise UserError(
            f"{source} is a model, without the optimizer's state; name its run or a checkpoint, "
            "or use init_from. checkpoint.branch_points keeps checkpoints to continue from"
        )
    raise UserError(f"{source} has no checkpoint to continue from")


def _check_settings(earlier: Recipe, recipe: Recipe, name: str) -> None:
    if isinstance(recipe.objective, Distillation):
        raise UserError(
            f"the rounds of {recipe.name} are shares of its budget, so it cannot be continued; "
            "start a new distillation with init_from"
        )
    changes = differences(earlier, recipe)
    # Other positions have a table of the old length.
    risen = [
        f"model.{key}"
        for key in (_MAY_RISE if recipe.model.positions == "rotary" else ())
        if getattr(recipe.model, key) > getattr(earlier.model, key)
    ]
    refused = [
        text
        for key, text in changes.items()
        if key == "optimizer.kind" or not key.startswith((*_MAY_CHANGE, *risen))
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
