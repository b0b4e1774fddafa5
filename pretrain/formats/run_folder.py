"""The files of a run."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.locking import is_held
from data_pipeline.stored import (
    NewerFormatError,
    fingerprint,
    read_json,
    read_versioned,
    write_json,
)
from pretrain.formats import upgrade

FORMAT_VERSION = 1
# The file that describes a checkpoint.
INDEX = "checkpoint.json"
# The files of a model.
WEIGHTS = "model.safetensors"
MODEL_CONFIG = "config.json"
# The names that a task may have, since files are named after it.
TASK_NAME = r"[A-Za-z0-9][\w-]{0,99}"
_RESULT_KEYS = {"task": str, "protocol": dict, "weights_sha256": str, "details": dict}


def default_out(name: str) -> Path:
    return Path(os.environ.get("DLM_RUNS") or "runs", name)


def default_name(name: str, size: str, preset: str) -> str:
    return f"{name}-{size}" if preset == "paper" else f"{name}-{size}-{preset}"


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int | None:
    """Return the step that a checkpoint or a milestone is named after."""
    found = re.fullmatch(r"step-(\d{8})", folder.absolute().name)
    return int(found[1]) if found else None


def step_folders(root: Path) -> list[Path]:
    """Return the checkpoints or milestones in `root`, oldest first."""
    return sorted(path for path in root.glob("step-*") if step_of(path) is not None)


def committed(root: Path) -> list[Path]:
    """Return the complete checkpoints in `root`, newest first."""
    return step_folders(root)[::-1]


def write_checksummed(path: Path, content: dict[str, Any]) -> None:
    write_json(path, content | {"checksum": fingerprint(content)})


def read_checksummed(path: Path, kind: str) -> dict[str, Any]:
    content = read_versioned(path, kind, FORMAT_VERSION)
    if content.pop("checksum", None) != fingerprint(content):
        raise UserError(f"{path} has been altered")
    return content


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.recipe_file = self.path / "recipe.toml"
        self.record_file = self.path / "record.json"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.stop_file = self.path / "STOP"
        self.out_of_memory_file = self.path / ".out-of-memory"
        self.lock_file = self.path / ".lock"
        self.checkpoints = self.path / "checkpoints"
        self.milestones = self.path / "milestones"
        self.evaluations = self.path / "eval"
        self.model = self.path / "model"
        self.best = self.path / "best"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def around(cls, model: Path) -> "RunFolder":
        """Return the run that a model, a milestone or a checkpoint belongs to."""
        run = cls.holding(model) or cls(model.absolute().parent)
        if not run.has_begun:
            raise UserError(f"{model} is not inside the folder of its run; move it back there")
        return run

    @classmethod
    def holding(cls, model: Path) -> "RunFolder | None":
        """Return the folder in which `model` lies as a run's model, milestone or checkpoint."""
        model = model.absolute()
        if model.parent.name in ("checkpoints", "milestones"):
            return cls(model.parent.parent)
        return cls(model.parent) if model.name in ("model", "best") else None

    def steps_behind(self, model: Path) -> int:
        """Return the steps that one of this run's models was trained for."""
        if model.absolute().name == "best":
            return read_json(model / MODEL_CONFIG)["best"]["step"]
        return step_of(model) or self.summary()["steps"]

    @property
    def teacher(self) -> "RunFolder":
        return RunFolder(self.path / "teacher")

    def latest_summary(self) -> dict[str, Any]:
        """Return the run's summary, or its teacher's until the run itself starts, or nothing."""
        return self.readable_summary() or self.teacher.readable_summary()

    def readable_summary(self) -> dict[str, Any]:
        """Return the summary, or nothing if it is missing or damaged."""
        try:
            return self.summary()
        except NewerFormatError:
            raise
        except UserError:
            return {}

    @property
    def has_begun(self) -> bool:
        return self.summary_file.is_file() or self.can_rebuild_summary

    @property
    def can_rebuild_summary(self) -> bool:
        is_described = self.record_file.is_file() or self.recipe_file.is_file()
        return is_described and any(self.checkpoints.glob("step-*"))

    @property
    def has_weights(self) -> bool:
        """Whether the run has come far enough to need no parent or initial model."""
        return self.finished or bool(committed(self.checkpoints))

    @property
    def finished(self) -> bool:
        return self.readable_summary().get("status") == "finished" and self.model.is_dir()

    @property
    def has_model(self) -> bool:
        return all((self.model / name).is_file() for name in (MODEL_CONFIG, WEIGHTS))

    @property
    def in_use(self) -> bool:
        """Whether a live job holds the folder's lock."""
        return is_held(self.lock_file)

    @property
    def state(self) -> str:
        """The summary's status, unless the lock knows better: a killed run is `dead`."""
        status = self.readable_summary().get("status")
        if self.in_use and not self.finished:
            return "running" if status == "running" else "starting"
        return "dead" if status in ("running", None) else status

    def summary(self) -> dict[str, Any]:
        try:
            if not self.summary_file.is_file():
                problem = "has no summary.json" if self.path.exists() else "does not exist"
                raise UserError(f"{self.path} {problem}; give the folder of a run (its --out)")
            return upgrade.summary(read_versioned(self.summary_file, "run summary", FORMAT_VERSION))
        except UserError as error:
            if isinstance(error, NewerFormatError) or not self.can_rebuild_summary:
                raise
        raise UserError(
            f"{self.summary_file} is missing or damaged; repeat the training command, which "
            "rebuilds it from the checkpoints"
        )

    def metrics(self) -> list[dict[str, Any]]:
        return list(self.logged_steps())

    def logged_steps(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of metrics, without any that a kill or a crash left unfinished."""
        if not self.metrics_file.exists():
            return
        with self.metrics_file.open("rb") as lines:
            for line in lines:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict):
                    yield record

    def results(self) -> list[dict[str, Any]]:
        """Return what `pretrain eval` has stored."""
        return [read_result(path) for path in self.result_files()]

    def result_files(self) -> list[Path]:
        return sorted(self.evaluations.glob("*.json"))

    def kept_models(self) -> list[Path]:
        """Return the milestones, and the final model if there is one."""
        milestones = step_folders(self.milestones)
        # A branch or a student may begin after all the shares that its recipe lists.
        if not (self.summary()["milestones"] or milestones):
            raise UserError(
                f"{self.path} has no milestone; a run keeps them if it is trained with, say, "
                "--set 'checkpoint.milestones=[0.25, 0.5]'"
            )
        if not (milestones or self.finished):
            raise UserError(f"{self.path} has reached no milestone yet; try again later")
        return [*milestones, self.model] if self.finished else milestones

    def finished_model(self) -> Path:
        """Return the last weights, or the best ones if the run has overfit and they still exist."""
        summary = self.summary()
        status = summary["status"]
        if self.finished:
            return self.best if summary.get("overfit") and self.best.is_dir() else self.model
        state = "has lost its model" if status == "finished" else f"is {status}, not finished"
        remedy = "wait for it" if self.in_use else "repeat its training command"
        if saved := step_folders(self.checkpoints):
            remedy += f", or name a checkpoint, such as {saved[-1]}"
        raise UserError(f"the run in {self.path} {state}; {remedy}")


def read_result(path: Path) -> dict[str, Any]:
    result = read_versioned(path, "evaluation", FORMAT_VERSION)
    for key, kind in _RESULT_KEYS.items():
        if not isinstance(result.get(key), kind):
            raise UserError(f"{path} is damaged: it has no {key}; evaluate again")
    if not re.fullmatch(TASK_NAME, result["task"]):
        raise UserError(f"{path} is damaged: {result['task']!r} is not the name of a task")
    return result
