"""One result from the evaluations of a method's seeds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipeline.manifest import fingerprint
from pretrain.evaluation.statistics import mean

Result = dict[str, Any]
Labelled = tuple[str, Result]

_FRESH_SAMPLES = ("generation", "markov", "moons")


def error_key(key: str) -> str:
    """Where a value's standard error is kept. lm-eval's keys end in ",FILTER"."""
    name, comma, rest = key.partition(",")
    return "stderr" if key == "nll" else f"{name}_stderr{comma}{rest}"


def over_seeds(label: str, by_seed: Mapping[int, Sequence[Result]]) -> Iterator[Labelled]:
    """Results of one protocol become their mean, first over evaluation seeds and then over runs.

    The error is over the runs, if there are several. Results that only some of
    the runs have get a label of their own, so that no line joins them.
    """
    sets: dict[str, dict[int, dict[int, Result]]] = {}
    for seed, results in sorted(by_seed.items()):
        for result in results:
            protocol = result["protocol"]
            key = fingerprint([protocol | {"seed": None}, result.get("share")])
            sets.setdefault(key, {}).setdefault(seed, {})[protocol.get("seed", 0)] = result
    for each in sets.values():
        own_label = label
        if each.keys() != by_seed.keys():
            own_label += f", seed {' + '.join(map(str, each))}"
        by_run = [_over_evaluation_seeds(list(own.values())) for own in each.values()]
        merged = _mean_of(by_run, counted_as="seeds")
        evaluation_seeds = sorted(set().union(*each.values()))
        if len(evaluation_seeds) > 1:
            merged = merged | {"protocol": merged["protocol"] | {"seed": evaluation_seeds}}
        yield own_label, merged


def _over_evaluation_seeds(results: Sequence[Result]) -> Result:
    """More seeds draw new samples, but score the same rows, whose error therefore stays."""
    merged = _mean_of(results, counted_as="evaluation_seeds")
    if len(results) == 1 or merged.get("task") in _FRESH_SAMPLES:
        return merged
    for key in merged.pop("by_seed"):
        errors = [result.get(error_key(key)) for result in results]
        if None not in errors:
            merged[error_key(key)] = max(merged[error_key(key)], float(np.mean(np.array(errors))))
    return merged


def _mean_of(results: Sequence[Result], counted_as: str) -> Result:
    """Pictures and texts are the first's. A flag is set if any has it."""
    if len(results) == 1:
        return results[0]
    merged: Result = results[0] | {counted_as: len(results), "by_seed": {}}
    for key in results[0]:
        values = [result.get(key) for result in results]
        if isinstance(values[0], float) and None in values:
            # An earlier release did not measure it, and one seed's figure is not their mean.
            merged[key] = None
        elif all(isinstance(value, bool) for value in values):
            merged[key] = any(values)
        elif key == "seconds":
            # One evaluation on a busy machine can take ten times as long.
            merged[key] = float(np.median(np.array(values)))
        elif "stderr" not in key and all(isinstance(value, int | float) for value in values):
            estimate = mean(np.array(values, float))
            merged[key] = estimate.value if len(set(values)) > 1 else values[0]
            merged["by_seed"][key] = values
            if error_key(key) in merged:
                merged[error_key(key)] = estimate.stderr
    if "row_nlls" in merged["details"]:
        rows = np.mean([result["details"]["row_nlls"] for result in results], axis=0)
        merged["details"] = merged["details"] | {
            "row_nlls": rows,
            "seed_nlls": [result["nll"] for result in results],
        }
    return merged
