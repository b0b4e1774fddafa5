"""A budget in epochs or tokens, as the number of steps that the plan charges FLOPs for."""

import numpy as np

from data_pipeline.errors import UserError
from pretrain.batches import Corpus
from pretrain.formats.record import Parent
from pretrain.planning.parent import rows_behind
from pretrain.recipe.checking import teacher_budget
from pretrain.recipe.schema import BudgetSettings, Recipe
from pretrain.row_order import MIXTURE_PERIOD


def with_budget_in_steps(recipe: Recipe, corpus: Corpus | None, parent: Parent | None) -> Recipe:
    """Return the recipe with the most steps that stay within its epochs or tokens.

    Like any budget, those include what a parent has read.
    """
    if recipe.budget.flops or recipe.budget.steps:
        return recipe
    batch_size = recipe.batch.size
    rows = _rows_in_budget(recipe, corpus)
    done = parent.step if parent else 0
    rows_left = rows - rows_behind(done, batch_size=batch_size, parent=parent)
    steps = done + rows_left // batch_size
    if steps < 1:
        raise UserError(
            f"the budget is {rows:,} rows, which is under one step of {batch_size:,}; raise "
            "budget.epochs or budget.tokens, or lower batch.size"
        )
    budget = BudgetSettings(steps=steps, convention=recipe.budget.convention)
    recipe = recipe.model_copy(update={"budget": budget})
    if recipe.teacher is None:
        return recipe
    teacher = recipe.teacher.model_copy(update={"budget": teacher_budget(recipe)})
    return recipe.model_copy(update={"teacher": teacher})


def _rows_in_budget(recipe: Recipe, corpus: Corpus | None) -> int:
    """In a mixture, the epochs are those of the folder that is repeated most."""
    budget = recipe.budget
    if budget.tokens:
        return budget.tokens // recipe.model.length
    assert budget.epochs is not None
    if corpus is None:
        raise UserError("budget.epochs depends on the data; pass --data, or give --flops")
    shares = np.diff(corpus.slots) / MIXTURE_PERIOD
    rows_an_epoch = np.min(corpus.row_counts("train") / shares)
    return round(budget.epochs * rows_an_epoch)
