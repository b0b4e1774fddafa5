import numpy as np
import pytest
import torch
from scipy import stats

from data_pipeline import UserError
from pretrain.draws import Draws
from pretrain.objectives.consistency import Times
from pretrain.objectives.interface import Denoiser, Moment
from tests import oracle
from tests.examples import assert_fused_is_dense, batch_of, example_of, objective_of
from tests.support import small_plan


@pytest.mark.parametrize("recipe", ["mcdlm", "ucdlm"])
@pytest.mark.parametrize(
    ("divergence", "anchor"), [("forward_kl", "reverse_kl"), ("reverse_kl", "forward_kl")]
)
@pytest.mark.parametrize("rows", ["shared", "split"])
def test_other_divergences_match_their_dense_formulas(packed, recipe, divergence, anchor, rows):
    settings = {
        "objective.divergence": divergence,
        "objective.anchor": anchor,
        "objective.anchor_rows": rows,
    }
    assert_fused_is_dense(small_plan(recipe, packed, settings)[0], 0.5)


@pytest.mark.parametrize(("kappa", "forwards"), [(0, 32), (0.4, 32), (1, 24)])
def test_shared_rows_all_pay_for_the_target_unless_nothing_uses_it(packed, kappa, forwards):
    plan, _ = small_plan("mcdlm", packed, {"objective.kappa": kappa, "preset": "tuned"})
    assert plan.recipe.objective.passes(8, Moment(0.5, 0.5)).forwards == forwards
    assert_fused_is_dense(plan, 0.5)


@pytest.mark.parametrize("recipe", ["mdlm", "udlm", "duo", "mcdlm", "mcdlm-jsd"])
def test_training_times_follow_their_beta_and_validation_stays_uniform(recipe):
    batch, draws = batch_of(np.zeros((2000, 4), int)), Draws(0, 1, np.arange(2000), 2000)
    anchors_only = ["kappa=1"] if "cdlm" in recipe else []
    plain, skewed = (objective_of(recipe, *anchors_only, f"times={t}") for t in ("uniform", [2, 5]))
    example = skewed.example(batch, draws, Moment(0.9, 0.5))
    t = oracle.time_of(example.xt if anchors_only else example.inputs)
    assert stats.kstest(t, stats.beta(2, 5).cdf).statistic < 0.005
    first, second = (each.likelihood_example(batch, draws) for each in (plain, skewed))
    torch.testing.assert_close(first.inputs.sigma, second.inputs.sigma)
    torch.testing.assert_close(first.scored.weights, second.scored.weights)


@pytest.mark.parametrize("recipe", ["mcdlm", "mcdlm-jsd", "ucdlm"])
def test_each_block_of_a_row_may_have_times_of_its_own(recipe):
    """Its noise and its weights are those of a whole row at these times."""
    batch, draws = batch_of(np.arange(320).reshape(8, 40) % 10), Draws(0, 1, np.arange(8), 8)
    objective, moment = objective_of(recipe), Moment(0.5, 0.5)
    paired, t, s = objective.draw_pairs(draws, moment)
    left = np.arange(40) < 20

    def noise_and_weights(t, s):
        class Timed(type(objective)):
            def draw_pairs(self, draws, moment):
                return Times(paired, t, s)

        example = Timed(**objective.model_dump()).example(batch, draws, moment)
        weights = torch.zeros(2, 320, dtype=torch.float64)
        for part in example.parts:
            weights[0, part.positions] = part.weights
        for part in (example.revealed, example.open):
            if part.anchor_weights is not None:
                weights[1, part.scored.positions] = part.anchor_weights
        return torch.cat([example.xt.ids, example.xs.ids, weights.view(16, 40)]), example

    blocks, example = noise_and_weights(
        *(np.where(left, x[:, None], x[:, None] / 2) for x in (t, s))
    )
    first, second = noise_and_weights(t, s)[0], noise_and_weights(t / 2, s / 2)[0]
    assert not first.equal(second)
    assert blocks.equal(torch.where(torch.from_numpy(left), first, second))
    timed = Denoiser(oracle.random_network(time_conditioning=True), 1)
    assert example.loss(timed, timed).total.isfinite()


def test_shared_rows_take_the_anchors_times_above_their_step():
    objective = objective_of("mcdlm", "times=bell", "delta_min=0.4", "delta_max=0.4")
    _, t, s = objective.draw_pairs(Draws(0, 1, np.arange(2000), 2000), Moment(0.5, 0.5))
    np.testing.assert_allclose(t - s, 0.4)
    bell = stats.beta(3, 3)
    assert stats.kstest(t, lambda x: 1 - bell.sf(x) / bell.sf(0.4)).statistic < 0.002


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
    for progress, kappa, most in ((0.6, 0.4, 5 / 8), (5 / 6, 0.3, 4 / 8), (1.0, 0.2, 3 / 8)):
        assert objective.kappa_at(progress) == pytest.approx(kappa)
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


def test_pairs_can_take_all_of_mdlms_times(packed):
    draws, objective = Draws(0, 1, np.arange(2000), 2000), objective_of("mcdlm", "pair_times=all")
    _, t, s = objective.draw_pairs(draws, Moment(0.5, 0.5))
    assert t == pytest.approx(objective_of("mdlm").draw_times(draws))
    assert (s[t < 1 / 8] == 0).all()
    assert (t - s)[s > 0].min() >= 1 / 8
    assert_fused_is_dense(small_plan("mcdlm", packed, {"objective.pair_times": "all"})[0], 0.5)


def test_cdlm_is_mdlm_and_costs_as_much_until_it_begins(packed):
    late, _ = small_plan("mcdlm", packed, {"objective.begin": 0.5, "budget.steps": 4})
    assert [step.passes.forwards for step in late.steps()] == [24, 24, 32, 32]
    network, losses = Denoiser(oracle.random_network(late.network), 1), []
    for plan in (late, small_plan("mdlm", packed)[0]):
        losses.append(example_of(plan, Moment(0.4, 0.5))[1].loss(network, network).total)
    torch.testing.assert_close(*losses)


def test_spread_rows_show_the_samplers_own_states():
    batch, draws = batch_of(np.zeros((400, 12), int)), Draws(0, 1, np.arange(400), 400)
    objective = objective_of("mdlm", "spread_rows=1", "spread_from=0.5")

    def masks(progress):
        inputs = objective.example(batch, draws, Moment(progress, 0.5)).inputs
        return inputs.ids.numpy() == 10, oracle.time_of(inputs).numpy()

    late, t = masks(0.5)
    states = [[1, 1, 1, 1], [0, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 1]]
    shifted = {tuple(np.roll(state * 3, shift)) for state in states for shift in range(4)}
    assert set(map(tuple, late)) == shifted
    assert late.mean(1) == pytest.approx(t, abs=1e-5)
    assert len(set(map(tuple, masks(0.4)[0]))) > 200
