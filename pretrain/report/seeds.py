"""One result from the evaluations of a method's seeds."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipeline.manifest import fingerprint
from pretrain.evaluation.statistics import mean

Result = dict[str, Any]
Labelled = tuple[str, Result]


def error_key(key: str) -> str:
    """Where a value's standard error is kept. lm-eval's keys end in ",FILTER"."""
    name, comma, rest = key.partition(",")
    return "stderr" if key == "nll" else f"{name}_stderr{comma}{rest}"


def over_seeds(label: str, by_seed: Mapping[int, Sequence[Result]]) -> Iterator[Labelled]:
    """Results of one protocol become their mean, with the error over seeds and a count of them.

    Those of other seeds than the fullest set get a label of their own, so that no line joins them.
    """
    sets: dict[str, dict[int, Result]] = {}
    for seed, results in sorted(by_seed.items()):
        for result in results:
            sets.setdefault(fingerprint(result["protocol"]), {})[seed] = result
    fullest = max(sets.values(), key=len, default={}).keys()
    for each in sets.values():
        own_label = label
        if each.keys() != fullest:
            own_label += f", seed {' + '.join(map(str, each))}"
        alike = list(each.values())
        yield own_label, _mean_of(alike) if len(alike) > 1 else alike[0]


def _mean_of(results: Sequence[Result]) -> Result:
    """Pictures and texts are the first seed's. A flag is set if any seed has it."""
    merged: Result = results[0] | {"seeds": len(results)}
    for key in results[0]:
        values = [result.get(key) for result in results]
        if all(isinstance(value, bool) for value in values):
            merged[key] = any(values)
        elif key == "seconds":
            # One evaluation on a busy machine can take ten times as long.
            merged[key] = float(np.median(np.array(values)))
        elif "stderr" not in key and all(isinstance(value, int | float) for value in values):
            estimate = mean(np.array(values))
            merged[key] = estimate.value if len(set(values)) > 1 else values[0]
            if error_key(key) in merged:
                merged[error_key(key)] = estimate.stderr
    if "row_nlls" in merged["details"]:
        rows = np.mean([result["details"]["row_nlls"] for result in results], axis=0)
        merged["details"] = merged["details"] | {
            "row_nlls": rows,
            "seed_nlls": [result["nll"] for result in results],
        }
    return merged
