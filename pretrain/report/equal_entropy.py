"""Whether a method's samples beat the baseline's at the same entropy.

Any model gets a lower generative perplexity from a lower temperature, and pays in entropy. So the
baseline is evaluated at several temperatures, and its log perplexity is interpolated at the entropy
of each other method's or sampler's samples.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

import numpy as np

from pretrain.evaluation.statistics import Mean, exponential, mean
from pretrain.report.groups import Group, Method
from pretrain.report.results import protocol_note, row_label, steps_of, table_order
from pretrain.report.seeds import Result, over_seeds
from pretrain.report.tables import Cell, Table


def perplexity_ratio(results: Sequence[Result], curves: Sequence[Sequence[Result]]) -> Mean | None:
    """A method's perplexity over the baseline's. None if an entropy lies outside a curve.

    `results` has one for each seed of the method, and `curves` one for each seed of the baseline.
    """
    gaps = []
    for result in results:
        row = [_log_gap(result, curve) for curve in curves]
        if None in row:
            return None
        gaps.append(row)
    # [the method's seeds, the baseline's seeds, value and sampling error]
    table = np.array(gaps, dtype=float)
    values = table[..., 0]
    over_ours = mean(values.mean(1)).stderr
    over_theirs = mean(values.mean(0)).stderr
    if over_ours is None or over_theirs is None:
        error = float(table[..., 1].mean())
    else:
        error = math.hypot(over_ours, over_theirs)
    return exponential(Mean(float(values.mean()), None if math.isnan(error) else error))


def _log_gap(result: Result, curve: Sequence[Result]) -> Mean | None:
    """Its error is that of the samples, with those of entropy and perplexity as independent."""
    points = sorted(curve, key=lambda point: point["entropy"])
    for low, high in pairwise(points):
        if low["entropy"] < result["entropy"] <= high["entropy"]:
            break
    else:
        return None
    slope = math.log(high["perplexity"] / low["perplexity"]) / (high["entropy"] - low["entropy"])
    level = math.log(low["perplexity"]) + slope * (result["entropy"] - low["entropy"])
    gap = math.log(result["perplexity"]) - level
    if result["perplexity_stderr"] is None:
        return Mean(gap, None)
    errors = []
    for point in (result, high):
        errors.append(point["perplexity_stderr"] / point["perplexity"])
        errors.append(slope * point["entropy_stderr"])
    return Mean(gap, math.hypot(*errors))


def _shared(result: Result) -> str:
    return protocol_note({"protocol": result["protocol"] | {"seed": None}})


class CooledBaseline:
    """The baseline's ancestral samples at its trained depth, over steps and temperatures."""

    def __init__(self, group: Group, task: str) -> None:
        self._method = group.baseline
        # By shared protocol and steps: each seed's results.
        self._curves: dict[tuple[str, int], dict[int, list[Result]]] = {}
        for run in group.baseline.runs:
            usual = {
                "sampler": "ancestral",
                "loops": run.recipe.loop.max,
                "adaptive": None,
                "top_p": 1,
            }
            for _, result in over_seeds("", {0: run.results(task)}):
                if usual.items() <= result["protocol"].items():
                    key = _shared(result), result["protocol"]["steps"]
                    self._curves.setdefault(key, {}).setdefault(run.recipe.seed, []).append(result)

    def ratios(self, method: Method, results: Sequence[Result]) -> dict[int, Mean | None]:
        """By the baseline's steps, for one result of each seed. Its own points get none."""
        found = {}
        own = results[0]["protocol"] if method is self._method else None
        for (protocol, steps), by_seed in sorted(self._curves.items()):
            if any(point["protocol"] == own for curve in by_seed.values() for point in curve):
                return {}
            curves = [curve for curve in by_seed.values() if len(curve) > 1]
            if protocol == _shared(results[0]) and curves:
                found[steps] = perplexity_ratio(results, curves)
        return found


def equal_entropy_table(group: Group, task: str) -> Table:
    baseline = CooledBaseline(group, task)
    protocols: list[str] = []
    rows: list[dict[str, Cell]] = []
    for method in group.methods:
        for results in sorted(method.results_by_seed(task), key=lambda own: table_order(own[0])):
            first = results[0]
            ratios = baseline.ratios(method, results)
            if first["protocol"]["temperature"] != 1 or not ratios or not method.is_diffusion:
                continue
            if _shared(first) not in protocols:
                protocols.append(_shared(first))
            row: dict[str, Cell] = {
                "method": row_label(method.label, first, along=["steps"]),
                "steps": steps_of(first),
                "calls": fmean(result["network_calls"] for result in results),
                "protocol": protocols.index(_shared(first)) + 1,
                "entropy": mean([result["entropy"] for result in results]),
                "perplexity": mean([result["perplexity"] for result in results]),
                "seeds": len(results),
            }
            for steps, ratio in ratios.items():
                row[f"ratio to {steps} steps"] = ratio or "outside its entropies"
            rows.append(row)
    notes = [
        f"A ratio is the row's perplexity over that of {group.baseline.label} with ancestral, at "
        "the temperature that gives it the same entropy. Below 1, the row is better.",
        "Errors are over the seeds of both, or over the samples if either has one seed.",
    ]
    if len(protocols) > 1:
        notes += [f"{number}. {text}" for number, text in enumerate(protocols, 1)]
    else:
        rows = [row | {"protocol": None} for row in rows]
    return Table("equal-entropy", f"{task}: perplexity at equal entropy", rows, notes)
