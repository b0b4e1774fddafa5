"""Runs gathered into methods, and methods into groups that may be ranked together."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from data_pipeline.errors import unknown
from data_pipeline.manifest import fingerprint
from pretrain.evaluation.tasks import Task, tasks_of
from pretrain.report.palette import Palette
from pretrain.report.runs import ImportedModel, Run
from pretrain.report.seeds import Labelled, Result, over_seeds

logger = logging.getLogger(__name__)

_LR = "optimizer.lr"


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
    def finished(self) -> bool:
        return self.runs[0].finished

    @property
    def val_nll(self) -> float:
        return fmean(run.ranked.nll for run in self.runs)

    @property
    def ranked_loops(self) -> list[int]:
        """The counts that `val_nll` is taken at. Each run chooses its own."""
        return sorted({loops for run in self.runs for loops in run.ranked.loops})

    @property
    def is_diffusion(self) -> bool:
        """Then its NLL is an upper bound."""
        return self.runs[0].summary["val_nll_is_bound"]

    def results_by_seed(self, task: str) -> list[list[Result]]:
        """For each protocol, one result of each run that has it, over its evaluation seeds."""
        found: dict[str, list[Result]] = {}
        for run in self.runs:
            for _, result in over_seeds(self.label, {0: run.results(task)}):
                key = fingerprint(result["protocol"] | {"seed": None})
                found.setdefault(key, []).append(result)
        return list(found.values())

    def results(self, task: str) -> Iterator[Labelled]:
        return over_seeds(self.label, {run.recipe.seed: run.results(task) for run in self.runs})

    def results_over_training(self, task: str) -> Iterator[Labelled]:
        by_seed = {run.recipe.seed: run.results_over_training(task) for run in self.runs}
        return over_seeds(self.label, by_seed)

    def finished_part(self) -> "Method":
        trials = [trial.finished_part() for trial in self.trials]
        return Method(
            self.label,
            runs=[run for run in self.runs if run.finished],
            trials=[trial for trial in trials if trial.runs],
        )


@dataclass(frozen=True)
class Group:
    """`methods` have the finished runs alone, and `begun` all. The baseline may be unfinished.

    `unmatched` has the terms that differ within the group, and `apart` says how it differs from
    the others.
    """

    methods: list[Method]
    begun: list[Method]
    baseline: Method
    unmatched: list[str]
    apart: str
    palette: Palette
    imported: Sequence[ImportedModel] = ()
    repeats: Sequence[Path] = ()

    @property
    def own_data(self) -> set[str]:
        """The fingerprints of what its runs trained on, with each corpus of a mixture."""
        found = set()
        for run in (run for method in self.begun for run in method.runs):
            found |= {run.summary["data_fingerprint"], run.validation_data}
            found.update(run.summary["corpus_fingerprints"])
        return found

    @property
    def tasks(self) -> dict[str, Task]:
        stored = [each for model in self.imported for each in model.stored_results]
        for method in self.begun:
            stored += [each for run in method.runs for each in run.stored_results]
        return tasks_of(stored)

    @property
    def ranking(self) -> list[Method]:
        return sorted(self.methods, key=lambda method: method.val_nll)

    @property
    def contenders(self) -> list[Method]:
        """Those that get a rank. An exact NLL cannot be shown to beat a bound, so it gets none."""
        return [method for method in self.ranking if method.is_diffusion] or self.ranking

    @property
    def references(self) -> list[Method]:
        return [method for method in self.ranking if method not in self.contenders]

    @property
    def unfinished(self) -> list[tuple[str, Run]]:
        found = []
        for method in self.begun:
            for each in (method, *method.trials):
                for run in each.runs:
                    seed = f", seed {run.recipe.seed}" if len(each.runs) > 1 else ""
                    if not run.finished:
                        found.append((each.label + seed, run))
        return found

    def control(self, key: str) -> float | None:
        """The unigram's or the bigram's NLL, from any run that has it."""
        if set(self.unmatched) - {"budget", "convention"}:
            has_baseline = self.baseline.finished or not self.methods
            method = self.baseline if has_baseline else self.methods[0]
            return method.runs[0].summary[key]
        known = (run.summary[key] for method in self.begun for run in method.runs)
        return next((nll for nll in known if nll is not None), None)

    def results(self, task: str, *, trials: bool = False) -> list[Labelled]:
        found: list[Labelled] = []
        for method in self.methods:
            found += method.results(task)
            if trials:
                for trial in method.trials:
                    found += trial.results(task)
        for model in self.imported:
            found += model.results(task)
        return found

    def results_over_training(self, task: str) -> list[Labelled]:
        """Nothing if only final models were evaluated."""
        found = [each for method in self.begun for each in method.results_over_training(task)]
        return found if any(result["share"] < 1 for _, result in found) else []


def _describe(values: dict[str, Any], keys: Sequence[str]) -> str:
    def text(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, int) and value > 10**7 else str(value)

    return ", ".join(f"{key} = {text(values.get(key, 'unset'))}" for key in keys)


def _varying(tables: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _methods(runs: Sequence[Run]) -> tuple[list[Method], list[Path]]:
    """And the folders of the runs that only repeat another."""
    methods: list[Method] = []
    repeats = []
    several_presets = len({run.recipe.preset for run in runs}) > 1
    # Of two runs with the same settings and seed, a finished one counts.
    for run in sorted(runs, key=lambda run: not run.finished):
        label = f"{run.recipe.name}, {run.recipe.preset}" if several_presets else run.recipe.name
        alike = (m for m in methods if (m.label, m.runs[0].settings) == (label, run.settings))
        if (method := next(alike, None)) is None:
            methods.append(Method(label, [run]))
        elif any(other.recipe.seed == run.recipe.seed for other in method.runs):
            logger.warning("%s repeats another run's settings and seed; left out", run.folder.path)
            repeats.append(run.folder.path)
        else:
            method.runs.append(run)
    return list(_labelled(list(_with_trials(methods)))), repeats


def _with_trials(methods: Sequence[Method]) -> Iterator[Method]:
    """Where one learning rate has more seeds than a method's others, those were its search."""
    families: dict[str, list[Method]] = {}
    for method in methods:
        rest = {key: value for key, value in method.runs[0].settings.items() if key != _LR}
        families.setdefault(fingerprint([method.label, rest]), []).append(method)
    for family in families.values():
        chosen, *others = sorted(family, key=lambda method: -len(method.runs))
        # Until the chosen rate has a finished run, another's would be hidden behind it.
        hides_a_result = not chosen.runs[0].finished and any(m.runs[0].finished for m in others)
        if others and len(others[0].runs) < len(chosen.runs) and not hides_a_result:
            yield replace(chosen, trials=sorted(others, key=lambda method: method.lr))
        else:
            yield from family


def _labelled(methods: Sequence[Method]) -> Iterator[Method]:
    """Methods of one recipe are told apart by the settings that most of them do not share."""
    for method in methods:
        tables = [other.runs[0].settings for other in methods if other.label == method.label]
        own = method.runs[0].settings
        keys = []
        for key in _varying(tables):
            counts = Counter(repr(table.get(key)) for table in tables)
            if 2 * counts[repr(own.get(key))] <= len(tables):
                keys.append(key)
        trials = [_named(trial, list(dict.fromkeys([*keys, _LR]))) for trial in method.trials]
        yield replace(_named(method, keys), trials=trials)


def _named(method: Method, keys: Sequence[str]) -> Method:
    if not keys:
        return method
    run = method.runs[0]
    shown = dict(run.settings)
    if parent := run.summary["parent"]:
        checkpoint = Path(parent["checkpoint"])
        shown["continue_from"] = f"{checkpoint.parent.parent.name} at step {parent['step']:,}"
    return replace(method, label=f"{method.label} ({_describe(shown, keys)})")


def _baseline(finished: Sequence[Method], begun: Sequence[Method], name: str | None) -> Method:
    """No other method stands in while it trains. A group without it takes mdlm, or its first."""
    if not any(run.recipe.name == name for method in begun for run in method.runs):
        name = "mdlm"

    def named(methods: Sequence[Method]) -> list[Method]:
        return [method for method in methods if method.runs[0].recipe.name == name]

    if not named(finished):
        return (named(begun) or finished or begun)[0]
    # Of several settings of the baseline, one with fewer seeds may only have been lucky.
    return min(named(finished), key=lambda method: (-len(method.runs), method.val_nll))


def group_runs(
    runs: Sequence[Run],
    imported: Sequence[ImportedModel],
    baseline: str | None,
    ignoring: Collection[str],
) -> list[Group]:
    """Runs that differ in the terms `ignoring` are still ranked together.

    Every group shows the imported models' evaluations beside its own.
    """
    names = {run.recipe.name for run in runs}
    if baseline is not None and baseline not in names:
        raise unknown("baseline", baseline, names)
    separating = [term for term in _varying([run.terms for run in runs]) if term not in ignoring]
    sets: dict[str, list[Run]] = {}
    for run in runs:
        sets.setdefault(repr([run.terms[term] for term in separating]), []).append(run)
    groups = []
    for members in sets.values():
        begun, repeats = _methods(members)
        methods = [part for part in map(Method.finished_part, begun) if part.runs]
        terms = _describe(members[0].terms, separating)
        group = Group(
            methods=methods,
            begun=begun,
            baseline=_baseline(methods, begun, name=baseline),
            unmatched=_varying([run.terms for run in members]),
            apart=f"Ranked apart from the other runs: {terms}." if separating else "",
            palette=Palette([]),
            imported=imported,
            repeats=repeats,
        )
        groups.append(group)
    by_importance = (m for group in groups for m in (group.baseline, *group.ranking, *group.begun))
    labels = [method.label for method in by_importance] + [model.label for model in imported]
    palette = Palette(labels)
    return [replace(group, palette=palette) for group in groups]
