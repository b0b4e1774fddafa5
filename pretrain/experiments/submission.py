"""A sweep's points on their way through Slurm: snapshots, job arrays and status."""

import getpass
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from filelock import BaseFileLock

from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.stored import read_json, write_bytes, write_json
from pretrain.experiments.comparison import Entry
from pretrain.experiments.sweep import Sweep
from pretrain.experiments.sweep_plans import plan_points
from pretrain.planning.identity import check_folder
from pretrain.recipe.precedence import shipped_folder
from pretrain.recipe.stored import differences, read_resolved, to_toml

# Slurm's default MaxArraySize allows indices up to 1000.
ARRAY_SIZE = 1000
ACTIVE = ("queued", "running")


def statuses(sweep: Sweep) -> dict[str, str]:
    """Say whether each point is finished, running, queued, stopped, failed or missing."""
    jobs = _recorded_jobs(sweep)
    waiting = any(point.name in jobs and not point.folder.finished for point in sweep.points)
    queue = _queue() if waiting else {}
    found = {}
    for point in sweep.points:
        folder = point.folder
        in_queue = queue.get(jobs.get(point.name, ""))
        if folder.finished:
            status = "finished"
        elif folder.in_use or in_queue == "RUNNING":
            status = "running"
        elif in_queue:
            status = "queued"
        elif summary := folder.latest_summary():
            status = "stopped" if summary["status"] == "stopped" else "failed"
        else:
            status = "failed" if point.name in jobs else "missing"
        found[point.name] = status
    return found


def sweep_progress(sweep: Sweep) -> list[dict[str, Any]]:
    """Return each point's status, and what its summary last recorded."""
    status = statuses(sweep)
    points = []
    for point in sweep.points:
        summary = point.folder.latest_summary()
        keys = ("steps", "planned_steps", "val_nll", "overfit", "error")
        facts = {key: summary.get(key) for key in keys}
        points.append({"name": point.name, "status": status[point.name], **facts})
    return points


def submitting(sweep: Sweep) -> BaseFileLock:
    """Hold this while submitting, so that two calls at once do not both submit a point."""
    sweep.out.mkdir(parents=True, exist_ok=True)
    return lock_on(sweep.out / ".lock")


def snapshot_due_points(sweep: Sweep, ranks: int | None = None) -> dict[str, Entry]:
    """Check every point, then freeze the settings of those that are neither done nor under way."""
    status = statuses(sweep)
    snapshots = sweep.out / "snapshots"
    entries = plan_points(sweep, ranks)
    for name, entry in entries.items():
        check_folder(entry.folder, entry.plan)
        if status[name] == "queued":
            queued = read_resolved(snapshots / f"{name}.toml")
            if changes := list(differences(queued, entry.plan.recipe).values()):
                raise UserError(
                    f"{name} is queued with other settings ({changes[0]}); scancel it first"
                )
    due = {
        name: entry for name, entry in entries.items() if status[name] not in (*ACTIVE, "finished")
    }
    snapshots.mkdir(parents=True, exist_ok=True)
    for name, entry in due.items():
        write_bytes(snapshots / f"{name}.toml", to_toml(entry.plan.recipe).encode())
        write_json(snapshots / f"{name}.json", entry.deepspeed.content)
    return due


def submit(
    sweep: Sweep, due: dict[str, Entry], options: Sequence[str]
) -> Iterator[tuple[str, list[str]]]:
    """Submit one job array for each size and GPU count, and then one for each trunk's branches.

    Yield each array's id and its points.
    """
    slurm = sweep.file.slurm
    jobs = _recorded_jobs(sweep)
    trunks = {name: entry.waits_for or "" for name, entry in due.items()}

    def resources(name: str) -> tuple[str, int, str]:
        return trunks[name], due[name].plan.recipe.engine.gpus, due[name].plan.recipe.size

    arrays = []
    for (trunk, gpus, size), group in groupby(sorted(due, key=resources), resources):
        if trunk and trunk not in due and trunk not in jobs:
            raise UserError(f"the trunk {trunk} is training outside Slurm; submit once it is done")
        per_node = min(gpus, slurm.gpus_per_node)
        names = list(group)
        if gpus % per_node:
            raise UserError(
                f"engine.gpus = {gpus} does not fill nodes of slurm.gpus_per_node = {per_node}"
            )
        own = [*slurm.options, *slurm.by_size.get(size, []), *options]
        flags = [
            f"--job-name={sweep.name}-{size}",
            f"--nodes={gpus // per_node}",
            f"--ntasks-per-node={per_node}",
        ]
        if not _names_gpus(own):
            flags.append(f"--gpus-per-node={per_node}")
        flags += own
        for first in range(0, len(names), ARRAY_SIZE):
            arrays.append((trunk, flags, names[first : first + ARRAY_SIZE]))
    out = sweep.out.absolute()
    (out / "logs").mkdir(exist_ok=True)
    for trunk, flags, names in arrays:
        place = [f"--array=0-{len(names) - 1}", f"--chdir={out}", "--output=logs/%A_%a.out"]
        if trunk:
            place += [f"--dependency=afterok:{jobs[trunk]}", "--kill-on-invalid-dep=yes"]
        job = _sbatch([*place, *flags, str(_templates() / "sweep.sh"), str(out), *names])
        jobs |= {name: f"{job}_{index}" for index, name in enumerate(names)}
        write_json(out / "jobs.json", jobs)
        yield job, names


def _names_gpus(options: Sequence[str]) -> bool:
    """Slurm takes a node's GPUs from --gres or from --gpus-per-node, and may refuse both."""
    return bool(re.search(r"--gres[= ]\S*gpu", " ".join(options)))


def _recorded_jobs(sweep: Sweep) -> dict[str, str]:
    path = sweep.out / "jobs.json"
    return read_json(path) if path.exists() else {}


def _templates() -> Path:
    """Return the user's copy of slurm/, which has their site.sh, or else the shipped one."""
    for folder in (os.environ.get("DLM_SLURM_DIR"), "slurm"):
        if folder and Path(folder, "sweep.sh").is_file():
            return Path(folder).absolute()
    return shipped_folder("slurm")


def _slurm(command: Sequence[str], name: str) -> str:
    if shutil.which(name) is None:
        raise UserError(
            f"{name} is not on PATH; without Slurm, use `pretrain sweep submit --local`"
        )
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise UserError(f"{name} failed: {result.stderr.strip()}")
    return result.stdout


def _sbatch(arguments: Sequence[str]) -> str:
    script = 'source "$1" >&2; shift; exec sbatch --parsable "$@"'
    printed = _slurm(
        ["bash", "-c", script, "bash", str(_templates() / "site.sh"), *arguments], "sbatch"
    )
    return printed.split()[-1].partition(";")[0]


def _queue() -> dict[str, str]:
    command = ["squeue", "--noheader", "--array", f"--user={getpass.getuser()}", "--format=%i %T"]
    return dict(line.split() for line in _slurm(command, "squeue").splitlines())
