import re

import pytest

from data_pipeline import UserError
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.recipe.stored import read_resolved, to_toml


def recipe_of(name, *assignments, **flags):
    return resolve(RunFlags(name, assignments=assignments, **flags))[0]


@pytest.mark.parametrize("name", shipped_names("recipe"))
def test_a_preset_changes_neither_the_method_nor_the_data_nor_the_budget(name):
    paper, tuned = (recipe_of(name, preset=preset) for preset in ("paper", "tuned"))
    assert paper == recipe_of(name)
    assert (paper.optimizer.kind, tuned.optimizer.kind) == ("adamw", "muon")
    assert (paper.budget, paper.data, paper.loop) == (tuned.budget, tuned.data, tuned.loop)
    objectives = [recipe.objective.model_dump(exclude={"times"}) for recipe in (paper, tuned)]
    assert objectives[0] == objectives[1]
    if tuned.teacher:
        assert tuned.teacher.optimizer.kind == "muon"


@pytest.mark.parametrize("size", shipped_names("size"))
def test_every_size_takes_the_preset_and_all_methods_train_alike(size):
    recipes = [recipe_of(name, size=size, preset="tuned") for name in ("mdlm", "mcdlm", "ar")]
    assert len({(r.optimizer, r.batch, r.model) for r in recipes}) == 1


def test_a_preset_lies_over_the_size_and_under_the_recipe_and_the_flags(tmp_path):
    (tmp_path / "mine.toml").write_text('preset = "tuned"\noptimizer.momentum = 0.5')
    recipe = recipe_of(str(tmp_path / "mine.toml"), "objective.times=uniform", size="170m")
    assert (recipe.optimizer.kind, recipe.optimizer.momentum) == ("muon", 0.5)
    assert (recipe.optimizer.lr, recipe.objective.times) == (8e-3, "uniform")
    with pytest.raises(UserError, match="did you mean 'tuned'"):
        recipe_of("mdlm", preset="tunde")


@pytest.mark.parametrize("kind", ["masked_consistency", "uniform_consistency"])
def test_a_bare_consistency_objective_has_the_reading_that_does_not_collapse(kind):
    bare = recipe_of("udlm", f"objective.kind={kind}").objective
    assert (bare.anchor, bare.anchor_rows) == ("cross_entropy", "shared")


def test_a_runs_own_recipe_takes_nothing_from_todays_defaults(tmp_path):
    """As the first release wrote it: without `anchor_rows` or `times`, here for a teacher."""
    old = ["teacher.objective.anchor_rows=split", "teacher.objective.times=uniform"]
    recipe = recipe_of("mcdlm-sdtt", *old, preset="tuned")
    file = tmp_path / "recipe.toml"
    file.write_text(re.sub(r"\b(anchor_rows|times) = .*", "", to_toml(recipe)))
    assert read_resolved(file) == recipe_of(str(file)) == recipe

    file.write_text(to_toml(recipe_of("mcdlm", preset="tuned")))
    assert recipe_of(str(file), "objective.kind=masked_diffusion").objective.times == (6, 6)


def test_a_plain_run_that_gains_loops_has_them_where_a_fresh_run_would(tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_text(to_toml(recipe_of("mdlm", size="170m")))
    for flags in (["loop.max=4"], ["loop.max=4", "loop.start=0"], []):
        assert recipe_of(str(file), *flags).loop == recipe_of("mdlm", *flags, size="170m").loop
    assert recipe_of(str(file), "loop.max=4").loop.start > 0
