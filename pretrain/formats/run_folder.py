"""The files of a run."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.locking import is_held
from data_pipeline.stored import NewerFormatError, read_versioned

FORMAT_VERSION = 1
# The files of a model.
WEIGHTS = "model.safetensors"
MODEL_CONFIG = "config.json"
# Files are named after it.
TASK_NAME = r"[A-Za-z0-9][\w-]{0,99}"


_RESULT_KEYS = ("task", "protocol", "weights_sha256", "details")


def step_name(step: int) -> str:
    return f"step-{step:08d}"


def step_of(folder: Path) -> int | None:
    """Of a checkpoint or a milestone."""
    found = re.fullmatch(r"step-(\d{8})", folder.absolute().name)
    return int(found[1]) if found else None


def step_folders(root: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in root.glob("step-*") if step_of(path) is not None)


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.recipe_file = self.path / "recipe.toml"
        self.summary_file = self.path / "summary.json"
        self.metrics_file = self.path / "metrics.jsonl"
        self.stop_file = self.path / "STOP"
        self.out_of_memory_file = self.path / ".out-of-memory"
        self.lock_file = self.path / ".lock"
        self.checkpoints = self.path / "checkpoints"
        self.milestones = self.path / "milestones"
        self.evaluations = self.path / "eval"
        self.model = self.path / "model"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def around(cls, model: Path) -> "RunFolder":
        """The run that a `model/` folder, a milestone or a checkpoint belongs to."""
        run = cls.holding(model) or cls(model.absolute().parent)
        if not run.has_begun:
            raise UserError(f"{model} is not inside the folder of its run; move it back there")
        return run

    @classmethod
    def holding(cls, model: Path) -> "RunFolder | None":
        """The folder in which `model` has the place of a run's model, milestone or checkpoint."""
        model = model.absolute()
        if model.parent.name in ("checkpoints", "milestones"):
            return cls(model.parent.parent)
        return cls(model.parent) if model.name == "model" else None

    def steps_behind(self, model: Path) -> int:
        """The steps that one of this run's models was trained for."""
        return step_of(model) or self.summary()["steps"]

    @property
    def teacher(self) -> "RunFolder":
        return RunFolder(self.path / "teacher")

    def latest_summary(self) -> dict[str, Any]:
        """The run's summary, or its teacher's until the run itself starts, or nothing."""
        return self.readable_summary() or self.teacher.readable_summary()

    def readable_summary(self) -> dict[str, Any]:
        """Nothing for a summary that is missing or damaged."""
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
        return self.recipe_file.is_file() and any(self.checkpoints.glob("step-*"))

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
            return _up_to_date(read_versioned(self.summary_file, "run summary", FORMAT_VERSION))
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
        """One at a time, and without any line that a kill or a crash left unfinished."""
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
        """What `pretrain eval` has stored."""
        return [read_result(path) for path in self.result_files()]

    def result_files(self) -> list[Path]:
        return sorted(self.evaluations.glob("*.json"))

    def kept_models(self) -> list[Path]:
        """The milestones, and the final model if there is one."""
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
        status = self.summary()["status"]
        if self.finished:
            return self.model
        state = "has lost its model" if status == "finished" else f"is {status}, not finished"
        remedy = "wait for it" if self.in_use else "repeat its training command"
        if saved := step_folders(self.checkpoints):
            remedy += f", or name a checkpoint, such as {saved[-1]}"
        raise UserError(f"the run in {self.path} {state}; {remedy}")


def _up_to_date(summary: dict[str, Any]) -> dict[str, Any]:
    """With the keys that earlier versions did not write."""
    data = summary.get("data_fingerprint")
    implied: dict[str, Any] = {
        "preset": "paper",
        "flops_are_known": True,
        "parent": None,
        "milestones": [],
        "validation_fingerprint": data,
        "training_data_is_gone": False,
        # Only the words of its error said so.
        "diverged": "has diverged" in str(summary.get("error")),
        # The rest were not measured.
        "corpus_fingerprints": [],
        "epochs": 0,
        "bigram_nll": None,
        "val_nll_by_corpus": {},
        # The blocks of 0.2.0's `val_nll_by_block` shared rows and documents, so they are not used.
        "val_block_nlls": [],
        "val_block_tokens": [],
        "val_block_nlls_by_loops": {},
    }
    return summary | {key: implied[key] for key in implied if key not in summary}


def read_result(path: Path) -> dict[str, Any]:
    result = read_versioned(path, "evaluation", FORMAT_VERSION)
    if missing := [key for key in _RESULT_KEYS if key not in result]:
        raise UserError(f"{path} is damaged: it has no {missing[0]}")
    if not re.fullmatch(TASK_NAME, str(result["task"])):
        raise UserError(f"{path} is damaged: {result['task']!r} is not the name of a task")
    return result
