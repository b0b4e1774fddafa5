import numpy as np
import pytest

from data_pipeline import UserError
from pretrain.objectives.interface import Moment
from tests import oracle
from tests.examples import assert_fused_is_dense, example_of, objective_of
from tests.support import small_plan


@pytest.mark.parametrize("recipe", ["mcdlm", "ucdlm"])
@pytest.mark.parametrize(
    ("divergence", "anchor"), [("forward_kl", "reverse_kl"), ("reverse_kl", "forward_kl")]
)
def test_other_divergences_match_their_dense_formulas(packed, recipe, divergence, anchor):
    settings = {"objective.divergence": divergence, "objective.anchor": anchor}
    assert_fused_is_dense(small_plan(recipe, packed, settings)[0], 0.5)


@pytest.mark.parametrize(
    ("schedule", "eighths"),
    [
        ("staged", [1, 1, 2, 4, 5]),
        ("increasing", [1, 1.4, 1.8, 3.4, 4.6]),
        ("decreasing", [5, 4.6, 4.2, 2.6, 1.4]),
    ],
)
def test_step_size_schedules(schedule, eighths):
    objective = objective_of("mcdlm", f"delta_schedule={schedule}")
    sizes = [
        objective.step_sizes(np.array([0.3]), progress)[0] for progress in (0, 0.1, 0.2, 0.6, 0.9)
    ]
    assert 8 * np.array(sizes) == pytest.approx(eighths)


def copies_after(objective, steps):
    decays = [objective.target_decay(n / steps, (n + 1) / steps, 0.9) for n in range(steps)]
    return [n + 1 for n, decay in enumerate(decays) if decay == 0], decays


def test_the_ppl_recipe_follows_its_three_late_schedules():
    objective = objective_of("mcdlm-ppl")
    copies, decays = copies_after(objective, 150)
    assert copies == [100, 110, 120, 130, 140]
    assert (set(decays[:99]), set(decays[99:])) == ({0.9}, {0, 1})
    for progress, anchors, most in ((0.6, 400, 5 / 8), (5 / 6, 300, 4 / 8), (1.0, 200, 3 / 8)):
        assert objective.anchors(1000, Moment(progress, 0.5)) == anchors
        assert objective.step_sizes(np.array([0.0, 1.0]), progress) == pytest.approx([1 / 8, most])


@pytest.mark.parametrize("recipe", ["sdtt", "dcd"])
def test_each_round_of_a_distillation_has_a_new_teacher_and_twice_the_step(recipe):
    objective = objective_of(recipe)
    copies, decays = copies_after(objective, 50)
    assert (copies, set(decays)) == ([10, 20, 30, 40], {0, 1})
    assert [objective.doubling(n / 50) for n in (9, 10, 29, 30, 49)] == [1, 2, 4, 8, 16]


def test_sdtts_teacher_reveals_a_share_of_delta_over_t(packed):
    plan, _ = small_plan(
        "sdtt", packed, {"model.length": 256, "batch.size": 64, "objective.delta": 0.05}
    )
    _, example = example_of(plan, Moment(0.25, 0.5))
    t, s = oracle.time_of(example.xt), oracle.time_of(example.xs)
    np.testing.assert_allclose(s, (t - 0.1).clamp(min=0), atol=1e-6)
    assert len(example.revealed) == pytest.approx(254 * (t - s).sum().item(), rel=0.06)


def test_dcds_two_levels_come_from_one_latent(packed):
    plan, _ = small_plan("dcd", packed, {"model.length": 256, "objective.delta": 0.05})
    batch, example = example_of(plan, Moment(0.25, 0.5))
    xt, xs = example.xt.ids.numpy(), example.xs.ids.numpy()
    assert (xs != xt).any()
    assert ((xs == xt) | (xs == batch.x0)).all()
    assert (example.xs.sigma < example.xt.sigma).all()


@pytest.mark.parametrize(
    ("recipe", "setting"),
    [("mcdlm", "delta_max=1.2"), ("mcdlm-ppl", "late_delta_max=2"), ("dcd", "rounds=11")],
)
def test_a_schedule_that_would_pass_time_zero_is_refused(recipe, setting):
    with pytest.raises(UserError, match=r"would give s .*< 0"):
        objective_of(recipe, setting)
