import math
from types import SimpleNamespace

import pytest

from pretrain.report.equal_entropy import equal_entropy_table, perplexity_ratio
from pretrain.report.groups import Method


def result(entropy, perplexity):
    errors = {"entropy_stderr": 0.0, "perplexity_stderr": 0.1 * perplexity}
    return {"entropy": entropy, "perplexity": perplexity, **errors}


CURVE = [result(4.0, 400), result(2.0, 10), result(3.0, 100)]


def test_a_cooled_baseline_is_no_better_than_the_baseline():
    ratio = perplexity_ratio([result(3.5, 200)], [CURVE])
    assert ratio == pytest.approx((1, 0.1 * math.sqrt(2)))


def test_the_error_is_over_the_seeds_of_both():
    worse = [result(each["entropy"], 4 * each["perplexity"]) for each in CURVE]
    ratio = perplexity_ratio([result(3.5, 100), result(3.5, 400)], [CURVE, worse])
    assert ratio == pytest.approx((0.5, 0.5 * math.log(2) * math.sqrt(2)))


@pytest.mark.parametrize("entropy", [1.9, 4.1])
def test_nothing_is_extrapolated(entropy):
    assert perplexity_ratio([result(entropy, 50)], [CURVE]) is None


def method(label, results):
    recipe = SimpleNamespace(seed=0, loop=SimpleNamespace(max=1))
    summary = {"val_nll_is_bound": True}
    run = SimpleNamespace(recipe=recipe, summary=summary, results=lambda task: results)
    return Method(label, [run])


def sampled(figures, **protocol):
    usual = {"sampler": "ancestral", "loops": 1, "adaptive": None, "top_p": 1, "steps": 4}
    facts = {"task": "generation", "takes_steps": True, "network_calls": 4.0, "details": {}}
    return figures | facts | {"protocol": usual | protocol}


def test_evaluation_seeds_make_one_row():
    baseline = method("a", [sampled(each, temperature=each["entropy"]) for each in CURVE])
    own = [sampled(result(3.5, 50 + 100 * seed), temperature=1, seed=seed) for seed in (0, 1)]
    group = SimpleNamespace(baseline=baseline, methods=[baseline, method("b", own)])
    (row,) = equal_entropy_table(group, "generation").rows
    assert row["ratio to 4 steps"].value == pytest.approx(0.5)


def test_another_sampler_of_the_baseline_is_set_against_each_step_count():
    curves = [
        sampled(result(each["entropy"], each["perplexity"] * 4 / steps), temperature=t, steps=steps)
        for t, each in enumerate(CURVE, 1)
        for steps in (4, 16)
    ]
    baseline = method("a", [*curves, sampled(result(3.5, 50), temperature=1, sampler="spread")])
    group = SimpleNamespace(baseline=baseline, methods=[baseline])
    (row,) = equal_entropy_table(group, "generation").rows
    assert row["method"] == "a, sampler = spread"
    assert [row[f"ratio to {steps} steps"].value for steps in (4, 16)] == pytest.approx([0.25, 1])
