"""The runs of a report, as far as they have come and can be read."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from pretrain.formats.model_folder import ModelConfig, find_model, is_imported, read_model_config
from pretrain.formats.run_folder import RunFolder, step_name
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved, without_seeds
from pretrain.report.loop_choice import Ranked, at_chosen_loops
from pretrain.report.seeds import Labelled, Result, over_seeds
from pretrain.report.stored_figures import TrainingLog, read_evaluation, read_log, read_summary


def terms_of(recipe: Recipe, summary: dict[str, Any]) -> dict[str, object]:
    """What must be equal before two runs' numbers are set against each other."""
    validation = summary["validation_fingerprint"]
    is_finished = summary["status"] == "finished"
    return {
        "budget": summary["budget_flops"],
        "all FLOPs known": summary["flops_are_known"],
        "convention": summary["convention"],
        "data": summary["data_fingerprint"],
        "model.length": recipe.model.length,
        "data.score_frame": recipe.data.score_frame,
        "long documents left out": recipe.data.overlong == "skip",
        "validation.rows": recipe.validation.rows,
        "validation text": "all" if validation == summary["data_fingerprint"] else validation,
        "training data is gone": summary["training_data_is_gone"],
        "NLL is given the length": is_finished and summary["val_nll_is_given_length"],
        "later tokens in sight": summary.get("later_tokens_in_sight", 0),
        "likelihood failed its check": bool(summary.get("likelihood_problem")),
    }


@dataclass(frozen=True)
class Run:
    """`weights_sha256` is that of the final model, and None until there is one."""

    folder: RunFolder
    recipe: Recipe
    summary: dict[str, Any]
    weights_sha256: str | None
    stored_results: list[Result]
    has_own_likelihood: bool = False

    @property
    def finished(self) -> bool:
        return self.weights_sha256 is not None

    @property
    def corpora(self) -> str:
        """The names of its data's folders, for a reader."""
        return ", ".join(Path(path).name for path in self.summary["data"])

    @property
    def terms(self) -> dict[str, object]:
        return terms_of(self.recipe, self.summary)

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
        if parent := self.summary["parent"]:
            own["continue_from"] = parent["history"][:8]
        return own

    @cached_property
    def ranked(self) -> Ranked:
        """The validation NLL that a finished run is ranked by."""
        return at_chosen_loops(self.summary)

    @cached_property
    def log(self) -> TrainingLog:
        return read_log(self.folder, length_nll=self.summary.get("val_length_nll", 0))

    @property
    def validation_data(self) -> str:
        """It differs from the data's fingerprint if text that was trained on is left out."""
        return self.summary["validation_fingerprint"]

    def results(self, task: str) -> list[Result]:
        """The evaluations of the final weights."""
        return [
            result
            for result in self.stored_results
            if result["task"] == task and result["weights_sha256"] == self.weights_sha256
        ]

    def results_over_training(self, task: str) -> list[Result]:
        """Those of all its models, each with the `share` of the budget that was spent on it."""
        earlier = [
            result | {"share": self._share_at(result["step"], result["training_flops"])}
            for result in self.stored_results
            if result["task"] == task and result["weights_sha256"] != self.weights_sha256
        ]
        return earlier + [result | {"share": 1.0} for result in self.results(task)]

    def share_spent(self, step: int, flops: int) -> float:
        summary = self.summary
        if self.recipe.budget.steps or step == summary["planned_steps"]:
            return step / summary["planned_steps"]
        return flops / summary["budget_flops"]

    def _share_at(self, step: int, flops: int) -> float:
        """A milestone has the share that was asked for, so that the seeds' milestones line up."""
        asked = None
        with suppress(UserError, OSError):
            asked = read_model_config(self.folder.milestones / step_name(step)).milestone
        share = self.share_spent(step, flops)
        return asked if asked and share < 1 else round(share, 4)


@dataclass(frozen=True)
class ImportedModel:
    """It has evaluations, but no training that could be matched with a run's."""

    label: str
    flops: int | None
    stored_results: list[Result]

    def results(self, task: str) -> Iterator[Labelled]:
        own = [result for result in self.stored_results if result["task"] == task]
        return over_seeds(self.label, {0: own})


class LeftOut(NamedTuple):
    path: Path
    reason: str


class Found(NamedTuple):
    runs: list[Run]
    imported: list[ImportedModel]
    left_out: list[LeftOut]


def find_runs(paths: Sequence[Path]) -> Found:
    """From runs and imported models, and from folders that hold them."""
    folders: dict[Path, RunFolder] = {}
    found = Found([], [], [])
    for path in paths:
        children = [] if _is_run(path) else sorted(path.glob("*/"))
        inside = list(filter(_is_run, children))
        folders |= {each.resolve(): RunFolder(each) for each in inside or [path]}
        for child in children:
            if child not in (*inside, *paths) and any(map(_is_run, child.glob("*/"))):
                found.left_out.append(LeftOut(child, "its runs lie deeper; name this folder too"))
    for folder in folders.values():
        try:
            if is_imported(folder.path):
                found.imported.append(_read_imported(folder, found))
            else:
                found.runs.append(_read_run(folder, found.left_out))
        except (UserError, OSError) as error:
            found.left_out.append(LeftOut(folder.path, str(error)))
    if not (found.runs or found.imported):
        reasons = (each.reason for each in found.left_out)
        raise UserError("\n  ".join(["no run can be read:", *reasons]))
    return found


def _is_run(path: Path) -> bool:
    folder = RunFolder(path)
    with suppress(UserError):
        if is_imported(path):
            return True
    return folder.has_begun or folder.recipe_file.is_file() or folder.teacher.has_begun


def _read_imported(folder: RunFolder, found: Found) -> ImportedModel:
    config = read_model_config(folder.path)
    label = f"imported {folder.path.absolute().name}"
    if any(model.label == label for model in found.imported):
        label = f"imported {folder.path}"
    results = _read_results(folder, config, config.loops, found.left_out)
    return ImportedModel(label, config.flops if config.flops_are_known else None, results)


def _read_run(folder: RunFolder, left_out: list[LeftOut]) -> Run:
    if folder.teacher.has_begun and not folder.has_begun:
        teacher = _read_run(folder.teacher, left_out)
        name = f"the teacher of {folder.path.absolute().name}"
        return replace(teacher, recipe=teacher.recipe.model_copy(update={"name": name}))
    summary = read_summary(folder)
    recipe = read_resolved(folder.recipe_file)
    if summary["status"] != "finished":
        results = _read_results(folder, None, recipe.loop.max, left_out)
        return Run(folder, recipe, summary, weights_sha256=None, stored_results=results)
    if not {"1", str(recipe.loop.max)} <= summary["val_nll_by_loops"].keys():
        raise UserError(f"{folder.summary_file} lacks an NLL for its recipe's loops; restore it")
    _, config = find_model(folder.finished_model())
    return Run(
        folder,
        recipe,
        summary,
        weights_sha256=config.weights_sha256,
        stored_results=_read_results(folder, config, recipe.loop.max, left_out, summary["steps"]),
        has_own_likelihood=config.plugin is not None and config.plugin.has_own_likelihood,
    )


def _read_results(
    folder: RunFolder,
    final: ModelConfig | None,
    loops: int,
    left_out: list[LeftOut],
    steps: int | None = None,
) -> list[Result]:
    results = []
    for path in folder.result_files():
        try:
            results.append(read_evaluation(path, final, steps) | {"trained_loops": loops})
        except (UserError, OSError) as error:
            left_out.append(LeftOut(path, str(error)))
    return results
