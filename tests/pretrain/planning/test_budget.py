import pytest

import pretrain
from pretrain.planning.plan import make_plan
from pretrain.recipe.resolve import RunFlags, resolve
from tests.support import SMALL, assignments, small_plan


@pytest.mark.parametrize("recipe", ["mdlm", "loopmdm"])
def test_epochs_and_tokens_buy_the_most_steps_that_stay_within_them(prompted, recipe):
    plan, _ = small_plan(recipe, prompted, {"budget.epochs": 2.5})
    rows = plan.data.manifests[0].splits["train"].documents
    assert 2.5 - 8 / rows < plan.epochs[0] <= 2.5
    in_steps, _ = small_plan(recipe, prompted, {"budget.steps": plan.last.number})
    assert (plan.budget_flops, plan.recipe) == (in_steps.last.flops, in_steps.recipe)
    plan, _ = small_plan(recipe, prompted, {"budget.tokens": 1e4})
    assert plan.tokens(plan.last.number) == 78 * 8 * 16


def test_a_mixture_stops_at_its_most_repeated_folder(packed):
    pairs = assignments(SMALL | {"budget.epochs": 2})
    recipe, _ = resolve(RunFlags("mdlm", data=[f"{packed}=3", f"{packed}=1"], assignments=pairs))
    assert make_plan(recipe).epochs == pytest.approx([2, 2 / 3], abs=0.03)


def test_a_teacher_has_its_share_of_the_steps(prompted):
    plan, _ = small_plan("sdtt", prompted, {"budget.epochs": 1})
    in_steps, _ = small_plan("sdtt", prompted, {"budget.steps": plan.last.number})
    assert plan.teacher.recipe == in_steps.teacher.recipe


def test_a_continued_run_counts_what_its_parent_read(prompted, tmp_path):
    settings = SMALL | {"budget.tokens": 256, "validation.count": 1}
    first = pretrain.train(recipe="mdlm", data=prompted, out=tmp_path / "a", settings=settings)
    again = pretrain.train(recipe="mdlm", data=prompted, out=tmp_path / "a", settings=settings)
    more = {"continue_from": first, "budget.tokens": 768, "batch.size": 16}
    longer = pretrain.train(out=tmp_path / "b", settings=more).summary()
    assert (again.summary()["steps"], longer["steps"], longer["tokens"]) == (2, 4, 768)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget.tokens": 100}, "6 rows, which is under one step of 8"),
        ({"budget.tokens": 1000, "budget.epochs": 1}, "exclude each other"),
    ],
)
def test_an_impossible_budget_is_refused(prompted, settings, message):
    with pytest.raises(pretrain.UserError, match=message):
        small_plan("mdlm", prompted, settings)
