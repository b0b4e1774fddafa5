"""Runs gathered into methods and comparisons, and the interval of two methods' difference."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.stats import t as student

from data_pipeline.errors import unknown
from pretrain.draws import Floats
from pretrain.evaluation.statistics import Noise, noise_over_groups
from pretrain.report.runs import ImportedModel, Run, run_table
from pretrain.report.tables import Compound

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """This is one NLL minus another. `margin` is half its interval, if anything gives one."""

    value: float
    margin: float | None

    @property
    def resolved(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin

    @property
    def outcome(self) -> str:
        if not self.resolved:
            return "not resolved"
        return "better" if self.value < 0 else "worse"

    @property
    def cell(self) -> Compound:
        if self.margin is None:
            return Compound(f"{self.value:+.3f} (no interval)", {"": self.value})
        low = self.value - self.margin
        high = self.value + self.margin
        text = f"{self.value:+.3f} ({low:+.3f} to {high:+.3f})"
        return Compound(text, {"": self.value, "low": low, "high": high})


def difference_over_blocks(ours: Floats, theirs: Floats, tokens: Sequence[float]) -> Difference:
    """Return Student's interval, with Welch and Satterthwaite's degrees of freedom.

    `ours` and `theirs` are summed NLLs [seeds, blocks] of the same held-out blocks.
    """
    gaps = ours.mean(0) - theirs.mean(0)
    value = float(gaps.sum() / sum(tokens))
    over_text = noise_over_groups(gaps, tokens)
    if over_text is None:
        return Difference(value, margin=None)
    noises = [over_text]
    for own, others in ((ours, theirs), (theirs, ours)):
        if len(own) > 1:
            # A method with one seed is taken to vary as much as the other.
            weight = 1 / len(own) + (1 if len(others) == 1 else 0)
            over_seeds = float(np.var(own.sum(1) / sum(tokens), ddof=1))
            noises.append(Noise(over_seeds * weight, freedom=len(own) - 1))
    variance = sum(noise.variance for noise in noises)
    if not variance:
        return Difference(value, margin=0.0)
    freedom = variance**2 / sum(noise.variance**2 / noise.freedom for noise in noises)
    quantile = float(student.ppf((1 + CONFIDENCE) / 2, freedom))
    return Difference(value, margin=quantile * math.sqrt(variance))


@dataclass(frozen=True, eq=False)
class Method:
    """A method's runs differ in their seed alone. `trials` are its other learning rates."""

    label: str
    begun: list[Run]
    trials: Sequence["Method"] = ()

    @property
    def runs(self) -> list[Run]:
        """Return the finished runs."""
        return [run for run in self.begun if run.finished]

    @property
    def first(self) -> Run:
        """Return the run that stands for all in their settings. It is finished if any is."""
        return self.begun[0]

    @property
    def val_nll(self) -> float:
        return fmean(run.ranked.nll for run in self.runs)

    @property
    def best_epochs(self) -> float | None:
        """Where the runs that have overfit had their best, or None if none has."""
        epochs = [run.ranked.epochs for run in self.runs if run.ranked.epochs is not None]
        return fmean(epochs) if epochs else None

    @property
    def is_diffusion(self) -> bool:
        """A diffusion model's NLL is an upper bound."""
        return self.first.summary.val_nll_is_bound

    def minus(self, other: "Method") -> Difference:
        """Compare on the first text that all runs scored. The seeds alone give no interval."""
        by_run = [run.block_scores for run in (*self.runs, *other.runs)]
        for text, first in by_run[0].items():
            if all(text in scores for scores in by_run):
                nlls = np.array([scores[text].nlls for scores in by_run])
                seeds = len(self.runs)
                return difference_over_blocks(nlls[:seeds], nlls[seeds:], tokens=first.tokens)
        return Difference(self.val_nll - other.val_nll, margin=None)


@dataclass(frozen=True)
class Comparison:
    """A comparison has the methods that are ranked together. Its baseline may be unfinished.

    `unmatched` has the parts of the comparison key that differ within it, and `apart` says how it
    differs from the other comparisons. `repeats` have the settings and seed of another run.
    """

    begun: list[Method]
    baseline: Method
    unmatched: list[str]
    apart: str
    repeats: Sequence[Path]
    imported: Sequence[ImportedModel]
    palette: Sequence[str] = ()

    @property
    def budget(self) -> float:
        return float(self.baseline.first.record.budget_flops)

    @cached_property
    def ranking(self) -> list[Method]:
        """Return the methods that have a finished run, the best first."""
        return sorted((each for each in self.begun if each.runs), key=lambda each: each.val_nll)

    @property
    def contenders(self) -> list[Method]:
        """An exact NLL cannot be shown to beat a bound, so it gets no rank beside one."""
        return [method for method in self.ranking if method.is_diffusion] or self.ranking

    @property
    def references(self) -> list[Method]:
        return [method for method in self.ranking if method not in self.contenders]

    @property
    def all_runs(self) -> list[tuple[Method, Run]]:
        """Return every run, also those of other learning rates, with its method."""
        methods = [each for method in self.begun for each in (method, *method.trials)]
        return [(method, run) for method in methods for run in method.begun]

    @property
    def unfinished(self) -> list[str]:
        return [run_label(method, run) for method, run in self.all_runs if not run.finished]

    def control(self, key: str) -> float | None:
        """Return `unigram_nll` or `bigram_nll`, from any run on the baseline's text that has it."""
        runs = [run for _, run in self.all_runs]
        if set(self.unmatched) - {"budget", "convention"}:
            has_baseline = self.baseline.runs or not self.ranking
            runs = [(self.baseline if has_baseline else self.ranking[0]).first]
        known = (getattr(run.summary, key) for run in runs)
        return next((nll for nll in known if nll is not None), None)


def run_label(method: Method, run: Run) -> str:
    return f"{method.label}, seed {run.recipe.seed}" if len(method.begun) > 1 else method.label


def compare_runs(
    runs: Sequence[Run],
    imported: Sequence[ImportedModel] = (),
    baseline: str | None = None,
    ignoring: Collection[str] = (),
) -> list[Comparison]:
    """Divide the runs by their comparison key, apart from the parts that it is `ignoring`."""
    names = {run.recipe.name for run in runs}
    if baseline is not None and baseline not in names:
        raise unknown("baseline", baseline, names)
    separating = [part for part in _varying([run.key for run in runs]) if part not in ignoring]
    table = run_table(runs)
    table["comparison"] = [repr([run.key[part] for part in separating]) for run in runs]
    comparisons = []
    for _, members in table.groupby("comparison", sort=False):
        keys = [run.key for run in members["run"]]
        methods, repeats = _methods(members)
        apart = f"Ranked apart from the other runs: {_describe(keys[0], separating)}."
        comparisons.append(
            Comparison(
                begun=methods,
                baseline=_baseline(methods, name=baseline),
                unmatched=_varying(keys),
                apart=apart if separating else "",
                repeats=repeats,
                imported=imported,
            )
        )
    methods = [m for each in comparisons for m in (each.baseline, *each.ranking, *each.begun)]
    labels = [method.label for method in methods] + [model.label for model in imported]
    return [replace(each, palette=list(dict.fromkeys(labels))) for each in comparisons]


def _methods(table: pd.DataFrame) -> tuple[list[Method], list[Path]]:
    """Return one comparison's methods, and the folders of the runs that only repeat another."""
    table = table.sort_values("finished", ascending=False, kind="stable")
    if table["preset"].nunique() > 1:
        table["name"] += ", " + table["preset"]
    is_repeat = table.duplicated(["name", "settings", "lr", "seed"])
    repeats = [run.folder.path for run in table.loc[is_repeat, "run"]]
    methods: list[Method] = []
    for (name, _), family in table[~is_repeat].groupby(["name", "settings"], sort=False):
        by_rate = family.groupby("lr", sort=False)["run"]
        methods += _with_trials([Method(name, list(runs)) for _, runs in by_rate])
    return list(_labelled(methods)), repeats


def _with_trials(rates: list[Method]) -> list[Method]:
    """Where one learning rate has more seeds than a method's others, those were its search."""
    chosen, *others = sorted(rates, key=lambda method: -len(method.begun))
    # Until the chosen rate has a finished run, another's would be hidden behind it.
    hides_a_result = not chosen.runs and any(method.runs for method in others)
    if others and len(others[0].begun) < len(chosen.begun) and not hides_a_result:
        return [replace(chosen, trials=others)]
    return rates


def _labelled(methods: Sequence[Method]) -> Iterator[Method]:
    """Tell a recipe's methods apart by the settings that most of them, or of their runs, lack."""
    for method in methods:
        family = [other for other in methods if other.label == method.label]
        by_method = [other.first.settings for other in family]
        by_run = [run.settings for other in family for run in other.begun]
        own = method.first.settings
        keys = [
            key
            for key in _varying(by_method)
            if not (_most_share(by_method, key, own) and _most_share(by_run, key, own))
        ]
        with_rate = list(dict.fromkeys([*keys, "optimizer.lr"]))
        trials = [_named(trial, with_rate) for trial in method.trials]
        yield replace(_named(method, keys), trials=trials)


def _most_share(tables: Sequence[dict[str, Any]], key: str, own: dict[str, Any]) -> bool:
    return 2 * sum(table.get(key) == own.get(key) for table in tables) > len(tables)


def _named(method: Method, keys: Sequence[str]) -> Method:
    if not keys:
        return method
    settings = dict(method.first.settings)
    if parents := [run.record.parent for run in method.begun if run.record.parent]:
        names = {Path(parent.checkpoint).parent.parent.name for parent in parents}
        name = names.pop() if len(names) == 1 else "each seed's trunk"
        settings["continue_from"] = f"{name} at step {parents[0].step:,}"
    return replace(method, label=f"{method.label} ({_describe(settings, keys)})")


def _baseline(methods: Sequence[Method], name: str | None) -> Method:
    """No other method stands in while it trains. Without it, mdlm or the first is taken."""
    if not any(method.first.recipe.name == name for method in methods):
        name = "mdlm"
    named = [method for method in methods if method.first.recipe.name == name]
    if finished := [method for method in named if method.runs]:
        # Of several settings of the baseline, one with fewer seeds may only have been lucky.
        return min(finished, key=lambda method: (-len(method.runs), method.val_nll))
    return (named or [method for method in methods if method.runs] or methods)[0]


def _varying(tables: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for table in tables for key in table)
    return [key for key in keys if any(table.get(key) != tables[0].get(key) for table in tables)]


def _describe(values: dict[str, Any], keys: Sequence[str]) -> str:
    def text(value: object) -> str:
        return f"{value:.6g}" if isinstance(value, int) and value > 10**7 else str(value)

    return ", ".join(f"{key} = {text(values.get(key, 'unset'))}" for key in keys)
