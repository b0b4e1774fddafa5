"""The runs of a report, as far as they have come and can be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from pretrain.formats.model_config import find_model
from pretrain.formats.run_folder import RunFolder, read_result, step_folders, step_of
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved, without_seeds
from pretrain.report.seeds import Result

_SUMMARY_KEYS = (
    "status",
    "steps",
    "planned_steps",
    "tokens",
    "flops",
    "own_flops",
    "inherited_flops",
    "initial_weights_sha256",
    "budget_flops",
    "convention",
    "data",
    "data_fingerprint",
    "val_nll",
    "val_nll_by_loops",
    "val_nll_is_bound",
    "val_nll_is_given_length",
    "inference_flops_by_loops",
    "unigram_nll",
)
_RESULT_KEYS = ("task", "protocol", "weights_sha256", "details")


@dataclass(frozen=True)
class Run:
    """`weights_sha256` is that of the final model, and None until there is one."""

    folder: RunFolder
    recipe: Recipe
    summary: dict[str, Any]
    weights_sha256: str | None
    stored_results: list[Result]

    @property
    def finished(self) -> bool:
        return self.weights_sha256 is not None

    @property
    def terms(self) -> dict[str, object]:
        """What must be equal before two runs' numbers are set against each other."""
        return {
            "budget": self.summary["budget_flops"],
            "convention": self.summary["convention"],
            "data": self.summary["data_fingerprint"],
            "model.length": self.recipe.model.length,
            "data.score_frame": self.recipe.data.score_frame,
            "validation.rows": self.recipe.validation.rows,
        }

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Equal for the seeds of one method."""
        own = {k: v for k, v in without_seeds(self.recipe).items() if not k.startswith("budget.")}
        own |= self.terms
        if steps := self.recipe.budget.steps:
            # The same steps cost each seed of a looped model different FLOPs.
            own["budget"] = f"{steps} steps"
        if initial := self.summary["initial_weights_sha256"]:
            own["init_from"] = initial[:8]
        if parent := self.summary.get("parent"):
            own["continue_from"] = parent["history"][:8]
        return own

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        return [line for line in self.folder.metrics() if isinstance(line, dict)]

    def results(self, task: str) -> list[Result]:
        """The evaluations of the final weights. Version 0.1.0 stored no step and no FLOPs."""
        spent = {"step": self.summary["steps"], "training_flops": self.summary["flops"]}
        return [
            result | spent
            for result in self.stored_results
            if result["task"] == task and result["weights_sha256"] == self.weights_sha256
        ]

    def results_over_training(self, task: str) -> list[tuple[float, Result]]:
        """Those of all its models, each with the share of the budget that was spent on it."""
        earlier = [
            (self._share_at(result["step"], result["training_flops"]), result)
            for result in self.stored_results
            if result["task"] == task and "step" in result
        ]
        return earlier + [(1.0, result) for result in self.results(task)]

    def share_spent(self, step: int, flops: int) -> float:
        summary = self.summary
        if self.recipe.budget.steps or step == summary["planned_steps"]:
            return step / summary["planned_steps"]
        inherited = summary["inherited_flops"]
        return (flops - inherited) / (summary["budget_flops"] - inherited)

    def _share_at(self, step: int, flops: int) -> float:
        """A milestone has the share that was asked for, so that the seeds' milestones line up."""
        share = self.share_spent(step, flops)
        asked = [each for each in self.recipe.checkpoint.milestones if each <= share]
        is_milestone = step in map(step_of, step_folders(self.folder.milestones))
        return max(asked) if asked and is_milestone and share < 1 else round(share, 4)


class LeftOut(NamedTuple):
    path: Path
    reason: str


def find_runs(paths: Sequence[Path]) -> tuple[list[Run], list[LeftOut]]:
    """From runs, and from folders that hold runs."""
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        inside = [] if _is_run(path) else list(filter(_is_run, sorted(path.glob("*/"))))
        folders |= {each.resolve(): RunFolder(each) for each in inside or [path]}
    runs = []
    left_out: list[LeftOut] = []
    for folder in folders.values():
        try:
            runs.append(_read_run(folder, left_out))
        except (UserError, OSError) as error:
            left_out.append(LeftOut(folder.path, str(error)))
    if not runs:
        raise UserError("\n  ".join(["no run can be read:", *(each.reason for each in left_out)]))
    return runs, left_out


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.has_begun or folder.recipe_file.is_file() or folder.teacher.has_begun


def _read_run(folder: RunFolder, left_out: list[LeftOut]) -> Run:
    if folder.teacher.has_begun and not folder.has_begun:
        raise UserError(f"the teacher of {folder.path} is still training")
    summary = folder.summary()
    _require_keys(summary, _SUMMARY_KEYS, folder.summary_file)
    recipe = read_resolved(folder.recipe_file)
    weights_sha256 = None
    if summary["status"] == "finished":
        weights_sha256 = find_model(folder.finished_model())[1].weights_sha256
    results = []
    for path in folder.result_files():
        try:
            result = read_result(path)
            _require_keys(result, _RESULT_KEYS, path)
        except (UserError, OSError) as error:
            left_out.append(LeftOut(path, str(error)))
            continue
        if "step" in result or result["weights_sha256"] == weights_sha256:
            results.append(result | {"trained_loops": recipe.loop.max})
        else:
            left_out.append(LeftOut(path, "it does not say which step it is of; evaluate again"))
    return Run(folder, recipe, summary, weights_sha256, results)


def _require_keys(content: dict[str, Any], keys: Sequence[str], path: Path) -> None:
    if missing := [key for key in keys if key not in content]:
        raise UserError(f"{path} is damaged: it has no {missing[0]}")
