"""One result from the evaluations of a method's seeds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from data_pipeline.manifest import fingerprint
from pretrain.evaluation.statistics import mean

Result = dict[str, Any]


def error_key(key: str) -> str:
    """Where a value's standard error is kept. lm-eval's keys end in ",FILTER"."""
    name, comma, rest = key.partition(",")
    return "stderr" if key == "nll" else f"{name}_stderr{comma}{rest}"


def over_seeds(results: Sequence[Result]) -> Iterator[Result]:
    """Results of one protocol become their mean, with the error over seeds and a count of them."""
    sets: dict[str, list[Result]] = {}
    for result in results:
        sets.setdefault(fingerprint(result["protocol"]), []).append(result)
    return (each[0] if len(each) == 1 else _mean_of(each) for each in sets.values())


def _mean_of(results: Sequence[Result]) -> Result:
    """Pictures and texts are the first seed's. A flag is set if any seed has it."""
    merged: Result = results[0] | {"seeds": len(results)}
    for key in results[0]:
        values = [result.get(key) for result in results]
        if all(isinstance(value, bool) for value in values):
            merged[key] = any(values)
        elif "stderr" not in key and all(isinstance(value, int | float) for value in values):
            estimate = mean(np.array(values))
            merged[key] = estimate.value if len(set(values)) > 1 else values[0]
            if error_key(key) in merged:
                merged[error_key(key)] = estimate.stderr
    if "row_nlls" in merged["details"]:
        rows = np.mean([result["details"]["row_nlls"] for result in results], axis=0)
        merged["details"] = merged["details"] | {"row_nlls": rows}
    return merged
