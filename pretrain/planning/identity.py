"""Whether a folder is free for a planned run, or holds that same run."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path

from data_pipeline.errors import UserError
from pretrain.formats.model_folder import read_model_config
from pretrain.formats.record import RunRecord, read_record
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.planning.plan import Plan, changed_start
from pretrain.recipe.schema import DataSettings
from pretrain.recipe.stored import differences, read_resolved, recipe_of

logger = logging.getLogger(__name__)


def check_folder(folder: RunFolder, plan: Plan) -> None:
    """Refuse a folder that holds anything but this run. This only reads."""
    path = folder.path
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file; name a folder")
    if plan.parent and Path(plan.parent.checkpoint).resolve().is_relative_to(path.resolve()):
        raise UserError(f"{path} is the run that continue_from names; choose a new --out")
    if not (folder.readable_summary() or folder.can_rebuild_summary or _holds_no_learning(folder)):
        _check_unused(folder, plan)
        return
    record = read_record(path)
    stored = recipe_of(record) if record else read_resolved(folder.recipe_file)
    other_data = _changed_data(folder, record, plan) if record else []
    other_start = changed_start(record, plan.recipe) if record else []
    changes = [*differences(stored, plan.recipe).values(), *other_data, *other_start]
    if record and not changes and folder.has_weights and record.position != plan.lineage.position:
        changes.append("the run began at another row of the data")
    if not changes:
        return
    listing = "".join(f"\n  {change}" for change in changes)
    if all(change.startswith("budget.") for change in changes):
        longer = shlex.quote(f"continue_from={path}")
        listing += f"\nTo train it longer, pass a new --out and --set {longer}"
    raise UserError(
        f"{path} holds a different run; choose another --out, or restore these:{listing}"
        "\nTo go on with it as it began, add any --ds_config that it had to this command:"
        f"\n  {_own_command(folder, DataSettings() if other_data else plan.recipe.data)}"
    )


def _own_command(folder: RunFolder, data: DataSettings) -> str:
    """Return the command that resumes a run. It names the `data`, which may have moved."""
    run = RunFolder(folder.path.absolute())
    words = ["pretrain", "train", "--recipe", str(run.recipe_file), "--out", str(run.path)]
    return shlex.join([*words, *data.as_flags()])


def _changed_data(folder: RunFolder, record: RunRecord, plan: Plan) -> list[str]:
    corpus = plan.corpus
    if corpus is None or corpus.fingerprint == record.data_fingerprint:
        return []
    if record.data_fingerprint:
        before = ", ".join(recipe_of(record).data.folders) or "the built-in corpus"
        now = ", ".join(map(str, corpus.folders))
        return [
            f"the data was {before} ({record.data_fingerprint}), and is now {now} "
            f"({corpus.fingerprint})"
        ]
    for checkpoint in committed(folder.checkpoints):
        with suppress(UserError, FileNotFoundError):
            if read_model_config(checkpoint).tokenizer != corpus.tokenizer:
                return ["the data has another tokenizer than the run began with"]
    logger.warning(
        "%s has lost its summary, so only the tokenizer shows that the data is the same as before",
        folder.path,
    )
    return []


def _holds_no_learning(folder: RunFolder) -> bool:
    """Say whether a run has begun here, and starting it again would lose nothing."""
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
    expected = [folder.stop_file]
    if folder.lock_file.exists():
        # A job may have been killed between these files and its first summary.
        expected += [folder.recipe_file, folder.record_file]
    if plan.teacher is not None:
        expected.append(folder.teacher.path)
        try:
            check_folder(folder.teacher, plan.teacher)
        except UserError as error:
            start = shlex.quote(f"init_from={folder.teacher.path}")
            raise UserError(
                f"{error}\nOnce that teacher is finished, a new --out and --set {start} distil it"
            ) from None
    for entry in sorted(path.iterdir()) if path.exists() else ():
        # Logs are often sent into the folder before the run starts.
        is_log = entry.suffix in (".log", ".out", ".err")
        if not (is_log or entry.name.startswith(".") or entry in expected):
            raise UserError(
                f"{path} holds files that are not a run ({entry.name}); "
                "choose a new or empty folder for --out"
            )
