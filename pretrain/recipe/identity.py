"""Whether a folder is free for a planned run, or holds that same run."""

from data_pipeline.errors import UserError
from pretrain.recipe.plan import Plan
from pretrain.recipe.resolve import differences, read_resolved
from pretrain.run_folder import RunFolder


def check_folder(folder: RunFolder, plan: Plan) -> None:
    """Refuse a folder that holds anything but this run. Reads only."""
    path = folder.path
    if path.exists() and not path.is_dir():
        raise UserError(f"--out {path} is a file; name a folder")
    if not folder.summary_file.exists():
        if plan.teacher is not None:
            check_folder(folder.teacher, plan.teacher)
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
        return
    summary = folder.summary()
    changes = differences(read_resolved(folder.recipe_file), plan.recipe)
    if plan.corpus is not None and summary["data_fingerprint"] != plan.corpus.fingerprint:
        changes.append(
            f"the data was {', '.join(summary['data'])} ({summary['data_fingerprint']}), and is "
            f"now {', '.join(map(str, plan.corpus.folders))} ({plan.corpus.fingerprint})"
        )
    if summary["initial_weights_sha256"] != (plan.initial and plan.initial.weights_sha256):
        changes.append("init_from names other weights than the run began with")
    if changes:
        listing = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{path} holds a different run; choose another --out, or restore these:{listing}"
        )
