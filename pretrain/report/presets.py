"""The settings that a preset chose for some methods, and that others do not share."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from data_pipeline.errors import UserError
from pretrain.recipe.precedence import preset_layer
from pretrain.report.groups import Method
from pretrain.report.runs import Run

_TIMES = "objective.times"


def preset_differences(methods: Sequence[Method]) -> dict[str, dict[str, list[str]]]:
    """By key, the labels of the methods that have each value."""
    runs = {method.label: method.runs[0] for method in methods}
    differences = {}
    for key in sorted(set().union(*map(_chosen_by_preset, runs.values()))):
        labels_by_value: dict[str, list[str]] = {}
        for label, run in runs.items():
            # A method without noise has no times to differ in.
            if key != _TIMES or not run.recipe.objective.pattern.is_causal:
                labels_by_value.setdefault(str(_value(run, key)), []).append(label)
        if len(labels_by_value) > 1:
            differences[key] = labels_by_value
    return differences


def _chosen_by_preset(run: Run) -> set[str]:
    recipe = run.recipe
    # A run may name a preset that this release does not have.
    with suppress(UserError):
        layer = preset_layer(recipe.preset, size=recipe.size, noise=recipe.objective.noise)
        return {key for key, setting in layer.items() if _value(run, key) == setting.value}
    return set()


def _value(run: Run, key: str) -> Any:
    if key != _TIMES:
        return run.settings.get(key, "unset")
    return "its own" if run.summary.get("ignores_times") else run.settings.get(key, "uniform")
