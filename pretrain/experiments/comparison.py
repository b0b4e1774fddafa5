"""Several recipes on one budget. All are checked before the first one trains."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from data_pipeline.errors import UserError
from pretrain.device import DeviceChoice
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.identity import check_folder
from pretrain.planning.plan import Plan, make_plan
from pretrain.recipe.checking import known_keys
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.precedence import assignment_layer
from pretrain.recipe.resolve import RunFlags, recipe_name, resolve
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)

_FIXED_LENGTH = ("sudoku", "moons")


class Branch(NamedTuple):
    """A branch leaves the point `trunk` after `flops`, at a checkpoint that may be yet to come."""

    trunk: str
    checkpoint: Path
    flops: int


@dataclass(frozen=True)
class Entry:
    """With a `branch`, the plan has all steps from the first, and is made again for training."""

    plan: Plan
    deepspeed: DeepSpeedFile
    folder: RunFolder
    branch: Branch | None = None

    @property
    def flops_to_run(self) -> int:
        return self.plan.flops_to_run - (self.branch.flops if self.branch else 0)

    @property
    def waits_for(self) -> str | None:
        """Return the trunk's name, until it has saved the checkpoint."""
        if self.branch is None or self.branch.checkpoint.exists():
            return None
        return self.branch.trunk


def plan_comparison(runs: Sequence[RunFlags], out: Path, ranks: int) -> list[Entry]:
    entries: list[Entry] = []
    for flags in _narrowed(runs):
        # A number of steps is the first recipe's, and the others get its FLOPs.
        flops = None
        if entries and entries[0].plan.recipe.budget.steps:
            flops = entries[0].plan.last.flops
        folder = RunFolder(out / recipe_name(flags))
        recipe, deepspeed = resolve(replace(flags, out=folder.path), ranks, flops)
        split_batch(recipe, ranks)
        entries.append(Entry(make_plan(recipe, folder), deepspeed, folder))
    _require_equal_terms([entry.plan for entry in entries])
    for entry in entries:
        check_folder(entry.folder, entry.plan)
    return entries


def shared_device(entries: Iterable[Entry]) -> DeviceChoice:
    """One process trains them all, and it cannot change its device."""
    choices = {entry.plan.recipe.engine.device for entry in entries}
    if len(choices) > 1:
        raise UserError("these runs differ in engine.device; give them all the same one")
    return choices.pop() if choices else "cpu"


def _narrowed(runs: Sequence[RunFlags]) -> Iterator[RunFlags]:
    layers = [assignment_layer(flags.assignments) for flags in runs]
    for flags, layer, keys in zip(runs, layers, applicable_keys(runs, layers), strict=True):
        for key in sorted(layer.keys() - keys):
            logger.info("%s does not apply to %s", key, flags.recipe)
        yield replace(
            flags, assignments=(), settings={key: layer[key] for key in layer if key in keys}
        )


def applicable_keys(runs: Sequence[RunFlags], keys: Sequence[Iterable[str]]) -> list[set[str]]:
    """Return each run's keys, without those that belong to another run's method.

    Otherwise `--set loop.max=6` would quietly turn the baseline into a second looped model.
    """
    # Any loop block fits in this many layers, so only the recipe itself is judged here.
    distinct = {
        (recipe, size): resolve(RunFlags(recipe, size, assignments=["model.layers=1024"]))[0]
        for recipe, size in {(flags.recipe, flags.size) for flags in runs}
    }

    def applies(key: str, flags: RunFlags) -> bool:
        # A key that no recipe takes is kept, so that it gets its error.
        is_known = key == "model.length" or any(_takes(recipe, key) for recipe in distinct.values())
        return _takes(distinct[flags.recipe, flags.size], key) or not is_known

    return [
        {key for key in own if applies(key, flags)} for flags, own in zip(runs, keys, strict=True)
    ]


def _takes(recipe: Recipe, key: str) -> bool:
    if key.startswith("loop."):
        return not recipe.loop.is_plain
    if key.startswith("modules."):
        return key.split(".")[1] in (recipe.modules or {})
    if key == "model.length":
        # A Sudoku or a point has a length of its own.
        return recipe.size not in _FIXED_LENGTH
    if key.startswith("teacher.") or key == "init_from":
        return recipe.teacher is not None
    return key in known_keys(type(recipe.objective))


def _require_equal_terms(plans: Sequence[Plan]) -> None:
    names = [plan.recipe.name for plan in plans]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f"two recipes are named {repeated[0]}, and would share a folder; rename one"
        )
    # These follow from the method, so such runs are trained, and the report ranks them apart.
    by_method = dict.fromkeys(["later tokens in sight", "all FLOPs known"])
    terms = [
        plan.record.comparison_key() | by_method | {"seed": plan.recipe.seed} for plan in plans
    ]
    for name, own in zip(names, terms, strict=True):
        for key, value in own.items():
            if value != terms[0][key]:
                raise UserError(
                    f"{names[0]} and {name} differ in {key} ({terms[0][key]} and {value}), so they "
                    "are not comparable; set it for all with --flops, --data or --set"
                )
