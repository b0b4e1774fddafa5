"""Whether a method's samples beat the baseline's at the same entropy.

Any model gets a lower generative perplexity from a lower temperature, and pays in entropy. So the
baseline is evaluated at several temperatures, and its log perplexity is interpolated at the entropy
of each other method's samples.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pretrain.evaluation.statistics import Mean, exponential, mean
from pretrain.report.groups import Group, Method
from pretrain.report.results import protocol_note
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


def _by_setting(method: Method, task: str) -> dict[tuple[int, str], list[list[Result]]]:
    """By steps and protocol: each seed's ancestral samples at its depth, at each temperature."""
    found: dict[tuple[int, str], dict[int, list[Result]]] = {}
    for run in method.runs:
        for _, result in over_seeds(method.label, {0: run.results(task)}):
            protocol = result["protocol"]
            usual = {
                "sampler": "ancestral",
                "loops": run.recipe.loop.max,
                "adaptive": None,
                "top_p": 1,
            }
            if usual.items() <= protocol.items():
                rest = protocol_note({"protocol": protocol | {"seed": None}})
                setting = (protocol["steps"], rest)
                found.setdefault(setting, {}).setdefault(run.recipe.seed, []).append(result)
    return {setting: list(found[setting].values()) for setting in sorted(found)}


def equal_entropy_table(group: Group, task: str) -> Table:
    baseline = _by_setting(group.baseline, task)
    protocols = sorted({protocol for _, protocol in baseline})
    rows: list[dict[str, Cell]] = []
    for method in group.methods:
        if method is group.baseline:
            continue
        for (steps, protocol), by_seed in _by_setting(method, task).items():
            curves = [curve for curve in baseline.get((steps, protocol), []) if len(curve) > 1]
            results = [
                each for own in by_seed for each in own if each["protocol"]["temperature"] == 1
            ]
            if not (curves and results):
                continue
            ratio = perplexity_ratio(results, curves)
            rows.append(
                {
                    "method": method.label,
                    "steps": steps,
                    "protocol": protocols.index(protocol) + 1 if protocols[1:] else None,
                    "entropy": mean([result["entropy"] for result in results]),
                    "perplexity": mean([result["perplexity"] for result in results]),
                    "ratio at equal entropy": ratio or "outside the baseline's entropies",
                    "seeds": len(results),
                }
            )
    notes = [
        f"The ratio is the method's perplexity over that of {group.baseline.label}, at the "
        "temperature that gives it the same entropy. Below 1, the method is better.",
        "Errors are over the seeds of both, or over the samples if either has one seed.",
    ]
    if len(protocols) > 1:
        notes += [f"{number}. {text}" for number, text in enumerate(protocols, 1)]
    return Table("equal-entropy", f"{task}: perplexity at equal entropy", rows, notes)
