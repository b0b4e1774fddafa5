"""The table of runs, which a report and a scaling fit are made from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint
from pretrain.formats.checkpoint import OVERFIT_NATS
from pretrain.formats.model_folder import ModelConfig, find_model, is_imported, read_model_config
from pretrain.formats.record import RunRecord, read_record
from pretrain.formats.results import (
    Evaluation,
    Summary,
    TrainingLog,
    Validation,
    read_evaluation,
    read_log,
    read_summary,
)
from pretrain.formats.run_folder import RunFolder, step_name
from pretrain.planning.parent import current_history
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved, without_seeds

_MOST_LISTED = 5


class BlockScores(NamedTuple):
    """These are the summed NLL and the tokens of each block of held-out rows."""

    nlls: Sequence[float]
    tokens: Sequence[float]


class Ranked(NamedTuple):
    """A run is ranked by this NLL, which was taken at one or two counts of `loops`.

    For a run that has overfit, `epochs` says where its best lay.
    """

    nll: float
    blocks: BlockScores
    loops: set[int]
    epochs: float | None = None


@dataclass(frozen=True, eq=False)
class Run:
    """`key` says what a run may be compared with. Only a finished one has the last two fields."""

    folder: RunFolder
    recipe: Recipe
    record: RunRecord
    key: dict[str, object]
    summary: Summary
    evaluations: list[Evaluation]
    final: Validation | None
    model: ModelConfig | None

    @property
    def finished(self) -> bool:
        return self.final is not None

    @property
    def validation(self) -> Validation:
        assert self.final is not None
        return self.final

    @property
    def has_own_likelihood(self) -> bool:
        return bool(self.model and self.model.plugin and self.model.plugin.has_own_likelihood)

    @property
    def corpora(self) -> str:
        """Name its data's folders, for a reader."""
        return ", ".join(Path(path).name for path in self.summary.data)

    @property
    def data_fingerprints(self) -> set[str]:
        """Return those of its data, of its validation text and of each corpus of a mixture."""
        own = {self.record.data_fingerprint, self.summary.validation_fingerprint}
        return own.union(self.summary.corpus_fingerprints)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Return what the seeds of one method have in common."""
        own = {k: v for k, v in without_seeds(self.recipe).items() if not k.startswith("budget.")}
        own |= self.key
        if steps := self.recipe.budget.steps:
            # The same steps cost each seed of a looped model different FLOPs.
            own["budget"] = f"{steps} steps"
        if initial := self.record.initial_weights_sha256:
            own["init_from"] = initial[:8]
        if parent := self.record.parent:
            own["continue_from"] = current_history(parent)[:8]
        return own

    @cached_property
    def has_overfit(self) -> bool:
        """An earlier release's run has only its curve to show that."""
        if self.summary.overfit is not None or not self.finished:
            return bool(self.summary.overfit)
        may_overfit = self.summary.epochs > 1 and not self.recipe.objective.uses_target
        if not may_overfit or self.recipe.teacher:
            return False
        _, nlls = self.curve(str(self.recipe.loop.max))
        return self.validation.nll > min(nlls) + OVERFIT_NATS

    @cached_property
    def ranked(self) -> Ranked:
        """Score each half of the held-out blocks by the choice that does best on the other.

        The choice is of the loop count, and of the validation if the run has overfit. The best of
        several NLLs would flatter it. A run that has no two halves, or no blocks for each count,
        stays at S_max.
        """
        validation = self.validation
        tokens = validation.block_tokens
        most = self.recipe.loop.max
        by_epochs: dict[float | None, dict[str, list[float]]] = {
            None: validation.block_nlls_by_loops or {str(most): validation.block_nlls}
        }
        if self.has_overfit:
            by_epochs = {v.epochs: v.block_nlls_by_loops for v in self.summary.past_validations}
        if not by_epochs:
            nll, flops = min(zip(*reversed(self.curve(str(most))), strict=True))
            epochs = self.summary.epochs * flops / self.summary.flops
            return Ranked(nll, BlockScores([], []), loops={most}, epochs=epochs)
        if not tokens:
            return Ranked(validation.nll, BlockScores([], []), loops={most})
        # S = 0 leaves the looped block out, which is no way to use the model.
        counts = range(1 if len(tokens) > 1 else most, most + 1)
        choices = {
            (epochs, int(loops)): nlls
            for epochs, by_loops in by_epochs.items()
            for loops, nlls in by_loops.items()
            if int(loops) in counts
        }

        def best_on(part: slice) -> tuple[float | None, int]:
            return min(choices, key=lambda choice: sum(choices[choice][part]))

        first = slice(len(tokens) // 2)
        second = slice(len(tokens) // 2, None)
        for_first = best_on(second)
        for_second = best_on(first) if len(tokens) > 1 else for_first
        nlls = choices[for_first][first] + choices[for_second][second]
        nll = validation.nll if len(choices) == 1 else sum(nlls) / sum(tokens)
        epochs, _ = best_on(slice(None))
        return Ranked(nll, BlockScores(nlls, tokens), {for_first[1], for_second[1]}, epochs)

    @cached_property
    def block_scores(self) -> dict[str, BlockScores]:
        """Return the last validation's scores and then each `eval nll`'s, by what they scored."""
        text = self.summary.validation_fingerprint
        found = {fingerprint([text, self.ranked.blocks.tokens]): self.ranked.blocks}
        nlls = [each for each in self.final_evaluations if each.task == "nll"]
        if self.has_overfit and not (self.model and self.model.best):
            nlls = []
        for each in sorted(nlls, key=lambda each: -each.protocol["rows"]):
            depth = each.settings.loops, each.settings.adaptive
            if each.protocol["data_fingerprint"] == text and depth == (self.recipe.loop.max, None):
                scores = BlockScores(each.by_block("row_nlls"), each.by_block("row_tokens"))
                found[fingerprint([each.protocol, each.seed, scores.tokens])] = scores
        return {key: scores for key, scores in found.items() if len(scores.tokens) > 1}

    @cached_property
    def log(self) -> TrainingLog:
        return read_log(self.folder)

    def curve(self, loops: str) -> tuple[list[float], list[float]]:
        """Return the FLOPs and the NLL at each validation so far."""
        own = [each for each in self.log.validations if loops in each.nll_by_loops]
        if self.finished and not own:
            return [float(self.summary.flops)], [self.validation.nll_by_loops[loops]]
        return [each.flops for each in own], [each.nll_by_loops[loops] for each in own]

    @cached_property
    def final_evaluations(self) -> list[Evaluation]:
        weights = self.model.weights_sha256 if self.model else None
        return [each for each in self.evaluations if each.weights_sha256 == weights]

    @property
    def evaluations_by_share(self) -> dict[float, list[Evaluation]]:
        """Return the evaluations of all its models, by the share of the budget behind each."""
        found: dict[float, list[Evaluation]] = {1.0: []}
        for each in self.evaluations:
            share = 1.0
            if each not in self.final_evaluations or (self.model and self.model.best):
                share = self._share_at(each.figures["step"], each.figures["training_flops"])
            found.setdefault(share, []).append(each)
        return found

    def _share_at(self, step: int, flops: int) -> float:
        """A milestone has the share that was asked for, so that the seeds' milestones line up."""
        share = flops / self.record.budget_flops
        if self.recipe.budget.steps or step == self.record.planned_steps:
            share = step / self.record.planned_steps
        asked = None
        with suppress(UserError, OSError):
            asked = read_model_config(self.folder.milestones / step_name(step)).milestone
        return asked if asked and share < 1 else round(share, 4)


def run_table(runs: Sequence[Run]) -> pd.DataFrame:
    """Return one row for each run. Runs of equal `settings` differ at most in `lr` and `seed`."""
    return pd.DataFrame(
        {
            "run": runs,
            "name": [run.recipe.name for run in runs],
            "preset": [run.recipe.preset for run in runs],
            "settings": [fingerprint(run.settings | {"optimizer.lr": None}) for run in runs],
            "lr": [run.recipe.optimizer.lr for run in runs],
            "seed": [run.recipe.seed for run in runs],
            "finished": [run.finished for run in runs],
            "parameters": [float(run.summary.parameters) for run in runs],
            "tokens": [float(run.summary.tokens) for run in runs],
            "budget": [float(run.record.budget_flops) for run in runs],
            "epochs": [run.summary.epochs for run in runs],
            "nll": [run.ranked.nll if run.finished else None for run in runs],
            "bigram_nll": [run.summary.bigram_nll or float("inf") for run in runs],
        }
    )


def listed(labels: Sequence[str]) -> str:
    rest = len(labels) - _MOST_LISTED
    return "; ".join(labels[:_MOST_LISTED]) + (f"; and {rest} more" if rest > 0 else "")


class ImportedModel(NamedTuple):
    """An imported model has evaluations, but no training that could be matched with a run's."""

    label: str
    flops: int | None
    loops: int
    evaluations: list[Evaluation]


class Found(NamedTuple):
    """`left_out` says of each folder or file that cannot be read why that is."""

    runs: list[Run]
    imported: list[ImportedModel]
    left_out: dict[Path, str]


def find_runs(paths: Sequence[Path]) -> Found:
    """Read the runs and imported models at these paths, or directly inside them."""
    folders: dict[Path, RunFolder] = {}
    found = Found([], [], {})
    for path in paths:
        children = [] if _is_run(path) else sorted(path.glob("*/"))
        inside = list(filter(_is_run, children))
        folders |= {each.resolve(): RunFolder(each) for each in inside or [path]}
        for child in children:
            if child not in (*inside, *paths) and any(map(_is_run, child.glob("*/"))):
                found.left_out[child] = "its runs lie deeper; name this folder too"
    for folder in folders.values():
        try:
            if is_imported(folder.path):
                found.imported.append(_read_imported(folder, found))
            else:
                found.runs.append(read_run(folder, found.left_out))
        except (UserError, OSError) as error:
            found.left_out[folder.path] = str(error)
    if not (found.runs or found.imported):
        raise UserError("\n  ".join(["no run can be read:", *found.left_out.values()]))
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
    flops = config.flops if config.flops_are_known else None
    evaluations = _read_evaluations(folder, config, steps=None, left_out=found.left_out)
    return ImportedModel(label, flops, config.loops, evaluations)


def read_run(folder: RunFolder, left_out: dict[Path, str]) -> Run:
    """Read a run, or its teacher until it begins. Unreadable evaluations go into `left_out`."""
    if folder.teacher.has_begun and not folder.has_begun:
        teacher = read_run(folder.teacher, left_out)
        name = f"the teacher of {folder.path.absolute().name}"
        return replace(teacher, recipe=teacher.recipe.model_copy(update={"name": name}))
    summary, final = read_summary(folder)
    recipe = read_resolved(folder.recipe_file)
    record = read_record(folder.path)
    assert record is not None, "a run with a summary has a record"
    model = None
    if final is not None:
        counts = final.nll_by_loops.keys()
        is_whole = counts == summary.inference_flops_by_loops.keys()
        if not (is_whole and counts >= {"1", str(recipe.loop.max)}):
            raise UserError(f"{folder.summary_file} is damaged (it lacks a loop count); restore it")
        _, model = find_model(folder.finished_model())
    key = record.comparison_key(folder.summary())
    evaluations = _read_evaluations(folder, model, summary.steps, left_out)
    return Run(folder, recipe, record, key, summary, evaluations, final, model)


def _read_evaluations(
    folder: RunFolder, model: ModelConfig | None, steps: int | None, left_out: dict[Path, str]
) -> list[Evaluation]:
    config = model.model_dump() if model else {}
    evaluations = []
    for path in folder.result_files():
        try:
            evaluations.append(read_evaluation(path, config, steps))
        except (UserError, OSError) as error:
            left_out[path] = str(error)
    return evaluations
