"""The runs of a report, gathered into methods and into groups that may be ranked together."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from data_pipeline.errors import UserError, unknown
from data_pipeline.manifest import fingerprint
from pretrain.formats.model_config import find_model
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import read_resolved, result_settings
from pretrain.report.seeds import Labelled, Result, over_seeds

logger = logging.getLogger(__name__)

_LR = "optimizer.lr"


def without_seeds(recipe: Recipe) -> dict[str, Any]:
    return {k: v for k, v in result_settings(recipe).items() if not k.endswith("seed")}


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    recipe: Recipe
    summary: dict[str, Any]
    weights_sha256: str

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
        return own

    @cached_property
    def _results(self) -> list[Result]:
        return [r for r in self.folder.results() if r["weights_sha256"] == self.weights_sha256]

    def results(self, task: str) -> list[Result]:
        """The evaluations of the final weights."""
        return [result for result in self._results if result["task"] == task]


@dataclass(frozen=True)
class Method:
    """Runs that differ in their seed alone. `trials` are other learning rates, with fewer seeds."""

    label: str
    runs: list[Run]
    trials: Sequence["Method"] = ()

    @property
    def lr(self) -> float:
        return self.runs[0].recipe.optimizer.lr

    @property
    def val_nll(self) -> float:
        return fmean(run.summary["val_nll"] for run in self.runs)

    def results(self, task: str) -> Iterator[Labelled]:
        return over_seeds(self.label, {run.recipe.seed: run.results(task) for run in self.runs})


@dataclass(frozen=True)
class Group:
    """`apart` names the terms that set this group off, or that differ within it."""

    methods: list[Method]
    baseline: Method
    apart: str

    def results(self, task: str, *, trials: bool = False) -> list[Labelled]:
        found: list[Labelled] = []
        for method in self.methods:
            found += method.results(task)
            if trials:
                for trial in method.trials:
                    found += trial.results(task)
        return found


def find_runs(paths: Sequence[Path]) -> list[Run]:
    folders: dict[Path, RunFolder] = {}
    for path in paths:
        inside = [] if RunFolder(path).has_begun else _runs_inside(path)
        for folder in inside:
            if folder.finished:
                folders[folder.path.resolve()] = folder
            else:
                logger.warning("%s is not finished, and is left out", folder.path)
        if not inside:
            folders[path.resolve()] = RunFolder(path)
    if not folders:
        raise UserError("none of these runs is finished; repeat their training commands")
    return [
        Run(
            folder,
            weights_sha256=find_model(folder.finished_model())[1].weights_sha256,
            summary=folder.summary(),
            recipe=read_resolved(folder.recipe_file),
        )
        for folder in folders.values()
    ]


def _runs_inside(path: Path) -> list[RunFolder]:
    folders = map(RunFolder, sorted(path.glob("*/")))
    return [folder for folder in folders if folder.has_begun]


def _describe(values: dict[str, Any], keys: Sequence[str]) -> str:
    def text(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, int) and value > 10**7 else str(value)

    return ", ".join(f"{key} = {text(values.get(key))}" for key in keys)


def _varying(tables: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _methods(runs: Sequence[Run]) -> list[Method]:
    methods: list[Method] = []
    several_presets = len({run.recipe.preset for run in runs}) > 1
    for run in runs:
        label = f"{run.recipe.name}, {run.recipe.preset}" if several_presets else run.recipe.name
        alike = (m for m in methods if (m.label, m.runs[0].settings) == (label, run.settings))
        if (method := next(alike, None)) is None:
            methods.append(Method(label, [run]))
        elif any(other.recipe.seed == run.recipe.seed for other in method.runs):
            logger.warning("%s repeats another run's settings and seed; left out", run.folder.path)
        else:
            method.runs.append(run)
    return list(_labelled(list(_with_trials(methods))))


def _with_trials(methods: Sequence[Method]) -> Iterator[Method]:
    """Where one learning rate has more seeds than a method's others, those were its search."""
    families: dict[str, list[Method]] = {}
    for method in methods:
        rest = {key: value for key, value in method.runs[0].settings.items() if key != _LR}
        families.setdefault(fingerprint([method.label, rest]), []).append(method)
    for family in families.values():
        chosen, *others = sorted(family, key=lambda method: -len(method.runs))
        if others and len(others[0].runs) < len(chosen.runs):
            yield replace(chosen, trials=sorted(others, key=lambda method: method.lr))
        else:
            yield from family


def _labelled(methods: Sequence[Method]) -> Iterator[Method]:
    """Methods of one recipe are told apart by the settings in which they differ."""
    for method in methods:
        keys = _varying([m.runs[0].settings for m in methods if m.label == method.label])
        trials = [_named(trial, list(dict.fromkeys([*keys, _LR]))) for trial in method.trials]
        yield replace(_named(method, keys), trials=trials)


def _named(method: Method, keys: Sequence[str]) -> Method:
    if not keys:
        return method
    return replace(method, label=f"{method.label} ({_describe(method.runs[0].settings, keys)})")


def group_runs(runs: Sequence[Run], baseline: str | None, *, together: bool) -> list[Group]:
    names = {run.recipe.name for run in runs}
    if baseline is not None and baseline not in names:
        raise unknown("baseline", baseline, names)
    varying = _varying([run.terms for run in runs])
    sets: dict[str, list[Run]] = {}
    for run in runs:
        sets.setdefault("" if together else repr(run.terms), []).append(run)
    groups = []
    for members in sets.values():
        methods = _methods(members)
        named = [m for m in methods if m.runs[0].recipe.name == (baseline or "mdlm")]
        if not varying:
            apart = ""
        elif together:
            apart = f"NOT MATCHED: these runs differ in {', '.join(varying)}."
        else:
            apart = f"Ranked apart from the other runs: {_describe(members[0].terms, varying)}."
        # Of several settings of the baseline, one with fewer seeds may only have been lucky.
        best = min(named or methods[:1], key=lambda m: (-len(m.runs), m.val_nll))
        groups.append(Group(methods, baseline=best, apart=apart))
    return groups
