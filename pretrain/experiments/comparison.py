"""Several recipes on one budget. All are checked before the first one trains."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from data_pipeline.errors import UserError
from pretrain.recipe.deepspeed_config import DeepSpeedFile, split_batch
from pretrain.recipe.identity import check_folder
from pretrain.recipe.plan import Plan, make_plan
from pretrain.recipe.resolve import RunFlags, known_keys, resolve
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.run_folder import RunFolder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    plan: Plan
    deepspeed: DeepSpeedFile
    folder: RunFolder


def plan_comparison(runs: Sequence[RunFlags], out: Path, ranks: int) -> list[Entry]:
    entries: list[Entry] = []
    for flags in where_they_apply(runs):
        recipe, deepspeed = resolve(flags, ranks)
        if entries and entries[0].plan.recipe.budget.steps:
            # A number of steps is the first recipe's, and the others get its FLOPs.
            budget = BudgetSettings(
                flops=entries[0].plan.last.flops, convention=recipe.budget.convention
            )
            recipe = recipe.model_copy(update={"budget": budget})
        split_batch(recipe, ranks)
        entries.append(Entry(make_plan(recipe), deepspeed, RunFolder(out / recipe.name)))
    _require_equal_terms([entry.plan for entry in entries])
    for entry in entries:
        check_folder(entry.folder, entry.plan)
    return entries


def where_they_apply(runs: Sequence[RunFlags]) -> list[RunFlags]:
    """Keep a method's own `--set` keys away from the recipes that lack that method.

    Otherwise `--set loop.max=6` would quietly turn the baseline into a second looped model.
    """
    recipes = [_bare(flags) for flags in runs]
    narrowed = []
    for flags, recipe in zip(runs, recipes, strict=True):
        kept = []
        for assignment in flags.assignments:
            key = _key(assignment)
            if _takes(recipe, key) or not any(_takes(other, key) for other in recipes):
                kept.append(assignment)
            else:
                logger.info("%s does not apply to %s", key, recipe.name)
        narrowed.append(replace(flags, assignments=kept))
    return narrowed


def _key(assignment: str) -> str:
    return assignment.partition("=")[0].strip()


def _bare(flags: RunFlags) -> Recipe:
    """The recipe without the keys in question, on a network that any loop block fits in."""
    return resolve(RunFlags(flags.recipe, flags.size, assignments=["model.layers=1024"]))[0]


def _takes(recipe: Recipe, key: str) -> bool:
    if key.startswith("loop."):
        return recipe.loop.max > 1
    return key in known_keys(type(recipe.objective))


def _require_equal_terms(plans: Sequence[Plan]) -> None:
    names = [plan.recipe.name for plan in plans]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(
            f"two recipes are named {repeated[0]}, and would share a folder; rename one"
        )
    terms = [
        {
            "budget": plan.budget_flops,
            "budget.convention": plan.recipe.budget.convention,
            "seed": plan.recipe.seed,
            "data": plan.corpus and plan.corpus.fingerprint,
            "model.length": plan.recipe.model.length,
            "data.score_frame": plan.recipe.data.score_frame,
            "validation.rows": plan.recipe.validation.rows,
        }
        for plan in plans
    ]
    for name, own in zip(names, terms, strict=True):
        for key, value in own.items():
            if value != terms[0][key]:
                raise UserError(
                    f"{names[0]} and {name} differ in {key} ({terms[0][key]} and {value}), so they "
                    "are not comparable; set it for all with --flops, --data or --set"
                )
