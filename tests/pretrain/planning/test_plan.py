import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline import UserError
from pretrain.flops import Passes
from pretrain.planning import schedule
from pretrain.planning.plan import make_plan
from pretrain.planning.schedule import Step
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve

PAPER_BUDGET = 854_443_008 * 512 * 1024 * 10**6


def plan_of(recipe, *assignments, size="170m", flops=None):
    resolved, _ = resolve(RunFlags(recipe, size, flops=flops, assignments=assignments))
    return make_plan(resolved, needs_data=False)


def test_the_papers_baseline_is_a_million_steps():
    plan = plan_of("mdlm")
    assert (plan.parameters, plan.last.number) == (169_627_218, 1_000_000)
    assert plan.last.flops == plan.budget_flops == PAPER_BUDGET
    assert plan.accountant.charged(Passes(1), 1) == 854_443_008 * 1024


@pytest.mark.parametrize(
    ("recipe", "convention", "steps"),
    [
        ("loopmdm", "dense", 599_444),
        ("loopmdm", "blocks", 521_739),
        ("mcdlm", "dense", 750_000),
        ("mcdlm-jsd", "dense", 833_333),
    ],
)
@pytest.mark.slow
def test_matched_runs_get_the_expected_steps(recipe, convention, steps):
    plan = plan_of(recipe, f"budget.convention={convention}")
    assert plan.last.number == pytest.approx(steps, rel=0.002)


@given(
    st.sampled_from(["mdlm", "loopmdm", "mcdlm", "loopcdlm", "udlm", "ar"]),
    st.integers(10**16, 10**17),
    st.integers(0, 99),
)
def test_a_run_takes_every_step_that_fits_and_no_other(recipe, budget, seed):
    plan = plan_of(recipe, f"seed={seed}", flops=str(budget))
    longer = plan_of(recipe, f"seed={seed}", f"budget.steps={plan.last.number + 1}")
    assert plan.last.flops <= budget < longer.last.flops


def test_budgets_are_exact_integers():
    assert plan_of("mdlm", size="1b").budget_flops == 10**21
    assert plan_of("mdlm", "budget.flops=123456789012345678.0").budget_flops == 123456789012345678


def test_loop_counts_are_uniform_and_follow_the_seed():
    first, second = (
        [step.loops for step in plan_of("loopmdm", f"seed={seed}", "budget.steps=12000").steps()]
        for seed in (0, 1)
    )
    assert first != second
    assert all(880 < first.count(loops) < 1120 for loops in range(1, 13))


def test_schedules_run_on_the_budget_spent_before_the_step():
    plan = plan_of("loopmdm", flops="1e17")
    steps = list(plan.steps())
    assert [s.moment.progress for s in steps] == [0, *(s.flops / 10**17 for s in steps[:-1])]
    by_steps = plan_of("loopmdm", "budget.steps=4")
    assert [step.moment.progress for step in by_steps.steps()] == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("kind", "heights"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("cosine", [0, 0.5, 1, 0.55, 0.1342542, 0.1]),
        ("wsd", [0, 0.5, 1, 1, 0.55, 0.1]),
    ],
)
def test_learning_rate_schedules(kind, heights):
    settings = [f"schedule={kind}", "lr=1", "warmup=0.2", "decay=0.2", "final_lr_ratio=0.1"]
    plan = plan_of("mdlm", "budget.steps=10", *(f"optimizer.{each}" for each in settings))
    rates = [plan.learning_rate(progress) for progress in (0, 0.1, 0.2, 0.6, 0.9, 1.0)]
    assert rates == pytest.approx(heights)


def test_a_warm_up_in_steps_ends_at_that_step():
    plan = plan_of("loopmdm", "optimizer.warmup_steps=5", "optimizer.lr=1", flops="1e17")
    rates = [plan.learning_rate(step.moment.progress) for step in plan.steps()]
    assert rates[4] < rates[5] == rates[6] == 1


@pytest.mark.parametrize("size", shipped_names("size"))
def test_a_size_gives_every_recipe_the_same_budget(size):
    # A row of two coordinates holds no block.
    with_blocks = {"bd3lm", "loopbd3lm", "ar-draft"} if size == "moons" else set()
    recipes = set(shipped_names("recipe")) - with_blocks
    budgets = {resolve(RunFlags(recipe, size))[0].budget.flops for recipe in recipes}
    assert len(budgets) == 1


def test_fixed_and_lognormal_poisson_loop_counts():
    def counts(kind):
        plan = plan_of("loopmdm", f"loop.counts={kind}", "budget.steps=40000")
        return np.array([step.loops for step in plan.steps()])

    assert set(counts("fixed")) == {12}
    drawn, generator = counts("lognormal_poisson"), np.random.default_rng(0)
    expected = np.minimum(
        1 + generator.poisson(generator.lognormal(np.log(5.5) - 0.125, 0.5, 10**6)), 24
    )
    np.testing.assert_allclose(
        np.bincount(drawn) / 40000, np.bincount(expected) / 10**6, atol=0.006
    )


def test_flop_proportional_counts_give_each_count_the_same_flops():
    steps = list(plan_of("loopmdm", "loop.counts=flop_proportional", "budget.steps=60000").steps())
    costs = np.diff([0.0, *(float(step.flops) for step in steps)])
    spent = np.bincount([step.loops for step in steps], costs)[1:]
    np.testing.assert_allclose(spent / spent.sum(), np.full(12, 1 / 12), rtol=0.05)


def test_loops_begin_at_their_share_of_the_budget():
    plan = plan_of("loopmdm", "loop.begin=0.6", "loop.counts=fixed", flops="1e18")
    steps, plain = list(plan.steps()), list(plan_of("mdlm", flops="1e18").steps())
    early = [step for step in plain if step.moment.progress < 0.6]
    assert steps[: len(early)] == early
    assert {step.loops for step in steps[len(early) :]} == {12}


@pytest.mark.parametrize(("recipe", "forwards"), [("sdtt", 5), ("dcd", 4)])
def test_a_distillation_shares_the_budget_with_its_teacher(recipe, forwards):
    plan, row = plan_of(recipe, flops="3e18"), 854_443_008 * 1024 // 3
    assert plan.teacher.last.number == 2 * 10**18 // (512 * 3 * row)
    assert plan.last.flops == plan.teacher.last.flops + plan.last.number * 128 * forwards * row
    assert 0 <= 3 * 10**18 - plan.last.flops < 128 * forwards * row
    assert (plan.recipe.optimizer.lr, plan.teacher.recipe.optimizer.lr) == pytest.approx(
        (6e-5, 3e-4)
    )


@pytest.mark.parametrize(("recipe", "layers"), [("tinygsm", 14), ("tinygsm-21", 21)])
def test_the_tinygsm_models(recipe, layers):
    plan = plan_of(recipe, "budget.steps=1", size=None)
    loop_norm = 512 if recipe == "tinygsm" else 0
    assert plan.parameters == 125_395_968 + (layers - 14) * 3_410_944 + loop_norm


@pytest.mark.parametrize(
    ("recipe", "begin"),
    [
        ("loopmdm", 0),
        ("loopmdm", 0.25),
        ("loopcdlm", 0),
        ("loopcdlm", 0.6),
        ("mcdlm-jsd", 0),
        ("mcdlm-warm", 0),
        ("mcdlm-ppl", 0),
    ],
)
@pytest.mark.parametrize("budget", ["budget.flops=1e16", "budget.steps=1024"])
def test_the_summed_plan_is_the_walked_one(monkeypatch, recipe, budget, begin):
    monkeypatch.setattr(schedule, "_CHUNK_STEPS", 64)
    plan = plan_of(recipe, budget, "batch.size=6", f"loop.begin={begin}")
    walked = list(plan.steps())
    assert plan.last == walked[-1]
    for after in (63, 64, 65, 700, len(walked)):
        assert list(plan.steps(after=after)) == walked[after:]
    shares = [1e-9, 0.25, 0.5, 0.77]
    reached = {next(s.number for s in walked if s.progress_after >= x): x for x in shares}
    assert plan.first_steps_past([*shares, 1]) == reached | {len(walked): 1}


def test_a_long_plan_is_not_walked_and_its_limit_goes_by_the_real_cost(monkeypatch):
    made = []
    monkeypatch.setattr(schedule, "Step", lambda *a, **k: made.append(None) or Step(*a, **k))
    plan = plan_of("loopmdm", "loop.counts=fixed", flops="1.6e22")
    assert plan.last.number == 16 * 10**21 // plan.accountant.charged(Passes(512), loops=12)
    assert len(plan.first_steps_past([0.25, 0.5])) == 2
    assert len(made) < plan.last.number / 500
    with pytest.raises(UserError, match="over the limit"):
        plan_of("loopmdm", "loop.counts=fixed", flops="2.2e22")
