"""Whether a folder is free for a planned run, or holds that same run."""

import logging
import shlex
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

from data_pipeline.errors import UserError
from pretrain.batches import Corpus
from pretrain.formats.checkpoint import Origin, Parent, committed, readable_indices
from pretrain.formats.model_config import read_model_config
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import Plan
from pretrain.recipe.schema import DataSettings, Recipe
from pretrain.recipe.stored import differences, differences_by_key, read_resolved, with_results_of

logger = logging.getLogger(__name__)


def origin_of(plan: Plan) -> Origin:
    return Origin(
        data_fingerprint=plan.data.fingerprint,
        initial_weights_sha256=_initial_weights(plan),
        position=plan.position,
        parent=plan.parent,
        keeps_unscored_rows=plan.data.keeps_unscored_rows,
    )


def _initial_weights(plan: Plan) -> str | None:
    if plan.parent is not None:
        return plan.parent.initial_weights_sha256
    return None if plan.initial is None else plan.initial.weights_sha256


def as_begun(folder: RunFolder, recipe: Recipe, chosen: Set[str]) -> Recipe:
    """For a run of a set, which cannot be given its own recipe.toml: it goes on as it began.

    A change to a key that the user has `chosen` is left in, for `check_folder` to refuse.
    """
    if not (folder.has_begun and folder.recipe_file.is_file()):
        if recipe.teacher is None:
            return recipe
        teacher = as_begun(folder.teacher, recipe.teacher, chosen)
        return recipe.model_copy(update={"teacher": teacher})
    stored = read_resolved(folder.recipe_file)
    changes = differences_by_key(stored, recipe)
    is_chosen = not _bare(chosen).isdisjoint(_bare(changes.keys()))
    if not changes or is_chosen or _labels(stored) != _labels(recipe):
        return recipe
    logger.warning(
        "%s goes on under its stored settings (%s); choose another --out for today's",
        folder.path,
        "; ".join(changes.values()),
    )
    return with_results_of(stored, recipe)


def _bare(keys: Set[str]) -> set[str]:
    return {key.removeprefix("teacher.").removeprefix("scale.") for key in keys}


def _labels(recipe: Recipe) -> list[str]:
    """With the objectives among them, a stored file cannot name a plug-in to import."""
    own = [recipe.name, recipe.size, recipe.preset, recipe.objective.kind]
    return own + (_labels(recipe.teacher) if recipe.teacher else [])


def check_folder(folder: RunFolder, plan: Plan) -> None:
    """Refuse a folder that holds anything but this run. Reads only."""
    path = folder.path
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file; name a folder")
    if plan.parent and Path(plan.parent.checkpoint).resolve().is_relative_to(path.resolve()):
        raise UserError(f"{path} is the run that continue_from names; choose a new --out")
    summary = folder.readable_summary()
    if not (summary or folder.can_rebuild_summary or _holds_no_learning(folder)):
        _check_unused(folder, plan)
        return
    stored = read_resolved(folder.recipe_file)
    changes = differences(stored, plan.recipe)
    if summary:
        changes += _other_origin(Origin.model_validate(summary), summary["data"], plan)
    elif folder.can_rebuild_summary:
        changes += _other_origin_by_checkpoints(folder, stored, plan)
    if changes:
        listing = "".join(f"\n  {change}" for change in changes)
        if all(change.startswith("budget.") for change in changes):
            longer = shlex.quote(f"continue_from={path}")
            listing += f"\nTo train it longer, pass a new --out and --set {longer}"
        is_same_data = not any(change.startswith("the data ") for change in changes)
        has_moved = is_same_data and plan.recipe.data.folders != stored.data.folders
        listing += (
            "\nTo go on with it as it began, add any --ds_config that it had to this command:"
            f"\n  {_own_command(folder, plan.recipe.data if has_moved else DataSettings())}"
        )
        raise UserError(
            f"{path} holds a different run; choose another --out, or restore these:{listing}"
        )


def _own_command(folder: RunFolder, moved_data: DataSettings) -> str:
    run = RunFolder(folder.path.absolute())
    words = ["pretrain", "train", "--recipe", str(run.recipe_file), "--out", str(run.path)]
    weights = moved_data.weights
    for index, name in enumerate(moved_data.folders):
        words += ["--data", f"{name}={weights[index]}" if weights else name]
    return shlex.join(words)


def _holds_no_learning(folder: RunFolder) -> bool:
    """A run has begun here, and starting it again would lose nothing."""
    begun = folder.recipe_file.is_file() and folder.lock_file.exists()
    has_more = folder.summary_file.exists() or folder.metrics_file.exists()
    return begun and has_more and not folder.model.exists()


def _check_unused(folder: RunFolder, plan: Plan) -> None:
    path = folder.path
    if folder.model.is_dir() and folder.recipe_file.is_file():
        raise UserError(
            f"{path} holds a model, but neither a sound summary.json nor a checkpoint to rebuild "
            "it from; restore one, or choose another --out"
        )
    if plan.teacher is not None:
        try:
            check_folder(folder.teacher, plan.teacher)
        except UserError as error:
            start = shlex.quote(f"init_from={folder.teacher.path}")
            raise UserError(
                f"{error}\nOnce that teacher is finished, a new --out and --set {start} distil it"
            ) from None
    # Logs are often sent into the folder before the run starts.
    others = sorted(
        entry.name
        for entry in (path.iterdir() if path.exists() else ())
        if not entry.name.startswith(".")
        and entry.suffix not in (".log", ".out", ".err")
        and entry != folder.stop_file
    )
    if plan.teacher is not None:
        others = [name for name in others if name != folder.teacher.path.name]
    if others and not (others == [folder.recipe_file.name] and folder.lock_file.exists()):
        raise UserError(
            f"{path} holds files that are not a run ({others[0]}); "
            "choose a new or empty folder for --out"
        )


def _other_origin(origin: Origin, data: list[str], plan: Plan) -> list[str]:
    changes = []
    if plan.corpus is not None and origin.data_fingerprint != plan.corpus.fingerprint:
        changes.append(
            f"the data was {', '.join(data)} ({origin.data_fingerprint}), and is "
            f"now {', '.join(map(str, plan.corpus.folders))} ({plan.corpus.fingerprint})"
        )
    if origin.initial_weights_sha256 != _initial_weights(plan):
        changes.append("init_from names other weights than the run began with")
    if not _same_parent(origin.parent, plan.parent):
        began_from = origin.parent.checkpoint if origin.parent else "unset"
        changes.append(f"continue_from was {began_from}")
    elif origin.position != plan.position and not changes:
        changes.append("the run began at another row of the data")
    return changes


def _same_parent(recorded: Parent | None, planned: Parent | None) -> bool:
    if recorded is None or planned is None:
        return recorded is planned
    return recorded.source == planned.source or recorded.weights_sha256 == planned.weights_sha256


def _other_origin_by_checkpoints(folder: RunFolder, stored: Recipe, plan: Plan) -> list[str]:
    checkpoints = committed(folder.checkpoints)
    for _, index in readable_indices(checkpoints):
        if index.origin is not None:
            return _other_origin(index.origin, stored.data.folders, plan)
    # The origin is lost. The tokenizer and the old folders remain.
    if plan.corpus is None:
        return []
    for checkpoint in checkpoints:
        with suppress(UserError, FileNotFoundError):
            if read_model_config(checkpoint).tokenizer != plan.corpus.tokenizer:
                return ["the data has another tokenizer than the run began with"]
    with suppress(UserError, OSError):
        if folders := [Path(name) for name in stored.data.folders]:
            before = Corpus(folders, stored.data.weights, stored.model.length, score_frame=True)
            origin = origin_of(plan).model_copy(update={"data_fingerprint": before.fingerprint})
            return _other_origin(origin, stored.data.folders, plan)
    logger.warning(
        "%s has lost its summary, so only the tokenizer shows that the data is the same as before",
        folder.path,
    )
    return []
