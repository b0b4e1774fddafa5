"""The tables of evaluations, from results whose figures the tests choose."""

import math
import re
from types import SimpleNamespace

import pytest
from scipy import stats

from pretrain.evaluation.statistics import Mean
from pretrain.evaluation.tasks import TASKS
from pretrain.experiments.sweep import read_sweep
from pretrain.flops import Accountant, Passes
from pretrain.formats.results import Evaluation
from pretrain.recipe.resolve import resolve
from pretrain.report import evaluations
from pretrain.report.evaluations import over_seeds, paper_tables, result_tables
from pretrain.report.few_steps import Quality, equal_entropy_table, perplexity_ratio
from pretrain.report.page import _filled, _published_for


def evaluation(task, figures, **protocol):
    return Evaluation.of({"task": task, "weights_sha256": "", "protocol": protocol, **figures})


def nll(value, loops=1, seed=0, stderr=0.0, **more):
    details = {"row_nlls": [value, value], "row_tokens": [1, 1], "row_blocks": [0, 1]}
    figures = {"nll": value, "stderr": stderr, "perplexity": 1.0, "data": "text"}
    protocol = {"loops": loops, "seed": seed, "draws": 8, "rows": 2, "data_fingerprint": "own"}
    return evaluation("nll", figures | more | {"details": details}, **protocol)


def scored(task, acc, loops=1, examples=9, **more):
    figures = {"data": task, "acc": acc, "acc_stderr": 0.3, **more}
    return evaluation("downstream", figures, loops=loops, examples=examples, harness_task=task)


def sampled(perplexity, entropy=5.25, **protocol):
    figures = {"perplexity": perplexity, "perplexity_stderr": 0.1 * perplexity}
    figures |= {"entropy": entropy, "entropy_stderr": 0.0, "data_entropy": 5.5}
    figures |= {"collapsed": False, "network_calls": 4.0, "takes_steps": True}
    usual = {"sampler": "ancestral", "steps": 4, "loops": 1, "temperature": 1, "top_p": 1}
    return evaluation("generation", figures, samples=8, **usual | protocol)


def results_of(looped="", **methods):
    """Each method has one run's evaluations, or else a dict of them by seed."""
    results = []
    for name, own in methods.items():
        by_seed = own if isinstance(own, dict) else {0: own}
        results += over_seeds(name, by_seed, trained_loops=4 if name in looped else 1)
    return results


def compared_with(run):
    return SimpleNamespace(baseline=SimpleNamespace(first=run))


def cells(table):
    return [list(table.shown.columns), *table.shown.to_numpy().tolist()]


def test_evaluation_seeds_are_averaged_within_each_run():
    one_run = [nll(1.0, seed=0, stderr=9.0), nll(3.0, seed=1, stderr=9.0)]
    (alone,) = over_seeds("a", {0: one_run})
    (both,) = over_seeds("a", {0: one_run, 1: [nll(8.0)]})
    assert [each.figure("nll") for each in (alone, both)] == [(2, 9), (5, 3)]
    (twice,) = over_seeds("a", {0: [nll(1.0), nll(3.0, stderr=9.0)]})
    assert twice.figure("nll") == (3, 9)
    # New samples are independent, so only their seeds' spread counts.
    (fresh,) = over_seeds("a", {0: [sampled(99.0, seed=0), sampled(101.0, seed=1)]})
    assert fresh.figure("perplexity") == (100, 1)


def test_a_figure_that_some_seeds_lack_is_missing_and_a_slow_seed_sets_no_time():
    runs = {0: [nll(1, seconds=1, repeat_nll=0.5)], 1: [nll(2, seconds=2)], 2: [nll(3, seconds=90)]}
    (result,) = over_seeds("a", runs)
    assert [result.cell(key) for key in ("repeat_nll", "seconds")] == [None, 2]


def test_a_plugins_results_are_told_apart_by_their_settings_of_any_type():
    results = [evaluation("own", {"x": 1.0}, steps=steps) for steps in (2, 4, [2, 4])]
    tables = result_tables("own", results_of(a=results))
    assert [cells(table) for table in tables] == [
        [["run", "steps", "x"], ["a", "2", "1"], ["a", "4", "1"]],
        [["run", "x"], ["a", "1"]],
    ]


def test_a_line_joins_equal_seeds_and_only_a_plain_network_is_level(monkeypatch):
    monkeypatch.setattr(evaluations, "line_plot", lambda curves, *_, **__: curves)
    seeds = {0: [nll(5), nll(4, loops=3)], 1: [nll(7), nll(6, loops=3), nll(1, loops=2)]}
    table = results_of(looped=("a", "b"), a=seeds, plain=[nll(9)], b=[nll(8)])
    (plot,) = evaluations.measure_plots(table, TASKS["nll"].measure, palette=[])
    assert {curve.label: (curve.x, [y.value for y in curve.y]) for curve in plot.png} == {
        "a": ([1, 3], [6, 5]),
        "a, seed 1": ([2], [1]),
        "plain": ([1, 3], [9, 9]),
        "b": ([1], [8]),
    }


def test_differences_are_from_the_trained_depth_and_pair_the_seeds_of_one_method():
    looped = {seed: [nll(5 + 2 * seed + s, loops=s) for s in (1, 4, 8)] for seed in (0, 1)}
    table = results_of(looped=("a",), a=looped, b={0: [nll(3)], 1: [nll(9)]})
    (shown,) = result_tables("nll", table, baseline="a")
    fewer, reference, more, other = shown.cells["minus baseline (paired)"]
    assert reference is None
    assert [[*gap.parts.values()] for gap in (fewer, more)] == [[-3] * 3, [4] * 3]
    welch = stats.ttest_ind([3, 9], [9, 11], equal_var=False).confidence_interval()
    assert [*other.parts.values()] == pytest.approx([-4, *welch])


def test_tasks_are_columns_and_only_a_full_row_has_an_average():
    x = {0: [scored("a", 0.2), scored("b", 0.8)], 1: [scored("a", 0.4), scored("b", 0.4)]}
    y = [scored("a", 0.1, loops=6, acc_norm=0.5)]
    (table,) = paper_tables("downstream", results_of(x=x, y=y), own_data=())
    assert cells(table) == [
        ["method", "a", "b", "average"],
        ["x", "30.0 ± 10.0", "60.0 ± 20.0", "45.0 ± 5.0"],
        ["y, S = 6", "50.0", "", ""],
    ]
    (table,) = paper_tables("downstream", results_of(x=x, z=[scored("a", 1, examples=2)]), ())
    assert "a (protocol 2)" in table.cells


def test_an_average_counts_neither_a_groups_tasks_nor_an_undefined_accuracy():
    x = [scored("a", 0.2), scored("both", 0.6), scored("part", 0.9, group="both")]
    y = [scored("a", None), scored("both", 0.5)]
    (table,) = paper_tables("downstream", results_of(x=x, y=y), own_data=())
    assert list(table.shown["average"]) == ["40.0 ± 21.2", ""]


def test_steps_are_columns_and_a_cooled_row_says_so():
    a = [sampled(70.0, steps=64), sampled(90.0, steps=8)]
    b = [sampled(50.0, steps=8, temperature=0.5)]
    (table,) = paper_tables("generation", results_of(a=a, b=b), own_data=())
    assert cells(table) == [
        ["method", "8 steps", "64 steps"],
        ["a", "90.0 ± 9.0 / 5.25", "70.0 ± 7.0 / 5.25"],
        ["b, temperature = 0.5", "50.0 ± 5.0 / 5.25", ""],
    ]
    assert table.csv().startswith("method,8 steps perplexity,")


def quality(entropy, perplexity):
    return Quality(Mean(entropy, 0.0), Mean(perplexity, 0.1 * perplexity))


POINTS = [(4.0, 400.0), (2.0, 10.0), (3.0, 100.0)]
CURVE = [quality(*point) for point in POINTS]


def test_a_cooled_baseline_is_no_better_than_the_baseline_and_is_not_extrapolated():
    assert perplexity_ratio([quality(3.5, 200)], [CURVE]) == pytest.approx((1, 0.1 * math.sqrt(2)))
    assert [perplexity_ratio([quality(at, 50)], [CURVE]) for at in (1.9, 4.1)] == [None, None]


def test_a_ratios_error_is_over_the_seeds_of_both():
    worse = [quality(entropy, 4 * perplexity) for entropy, perplexity in POINTS]
    ratio = perplexity_ratio([quality(3.5, 100), quality(3.5, 400)], [CURVE, worse])
    assert ratio == pytest.approx((0.5, 0.5 * math.log(2) * math.sqrt(2)))


def test_other_methods_and_samplers_are_set_against_each_step_count_at_equal_entropy():
    baseline = [
        sampled(perplexity * 4 / steps, entropy, temperature=heat, steps=steps)
        for heat, (entropy, perplexity) in enumerate(POINTS, 1)
        for steps in (4, 16)
    ]
    table = results_of(
        a=[*baseline, sampled(50.0, 3.5, sampler="spread")],
        b=[sampled(50.0 + 100 * seed, 3.5, seed=seed) for seed in (0, 1)],
    )
    methods = [SimpleNamespace(label=label, is_diffusion=True) for label in "ab"]
    comparison = SimpleNamespace(baseline=methods[0], ranking=methods)
    rows = equal_entropy_table("generation", table, comparison).cells
    assert list(rows["method"]) == ["a, sampler = spread", "b"]
    ratios = [ratio.value for steps in (4, 16) for ratio in rows[f"ratio to {steps} steps"]]
    assert ratios == pytest.approx([0.25, 0.5, 1, 2])


@pytest.mark.parametrize(("pairs", "count"), [([], 1), (["model.width=96"], 0)])
def test_published_figures_stand_only_beside_the_papers_network(tmp_path, pairs, count):
    sweep = read_sweep(
        "paper-loopmdm", tmp_path, assignments=pairs, only=["mdlm,corpus=openwebtext"]
    )
    (point,) = sweep.points
    run = SimpleNamespace(recipe=resolve(point.flags, None)[0], corpora="openwebtext")
    figures = _published_for(compared_with(run), sweep.file.published)
    ours = paper_tables("generation", results_of(mdlm=[sampled(70.0)]), own_data=())
    _, *theirs = _filled(ours, figures)
    assert [table.cells["1024 steps"][0] for table in theirs] == ["42.56 ± 1.09"] * count


def test_the_papers_budgets_are_its_baselines_steps_and_each_gets_its_own_figures(tmp_path):
    sweep = read_sweep("paper-loopmdm", tmp_path, only=["mdlm", "tinygsm-14,seed=0"])
    found = []
    for point in sweep.points:
        corpus = re.search(r"corpus=([\w-]+)", point.name)[1]
        recipe = resolve(point.flags, None)[0]
        vocab = {"lm1b": 30_522, "tinygsm": 151_645}.get(corpus, 50_258)
        step = Accountant(recipe.network(vocab, None)).charged(Passes(recipe.batch.size), loops=1)
        run = SimpleNamespace(recipe=recipe, corpora=corpus)
        tables = {each.beside for each in _published_for(compared_with(run), sweep.file.published)}
        found.append((corpus, recipe.batch.size, recipe.budget.flops / step, tables))
    assert found == [
        ("openwebtext", 512, 1e6, {"matched", "generation-by-steps", "zero-shot-by-corpus"}),
        ("fineweb-edu", 512, 1e6, {"matched", "downstream-by-task"}),
        ("lm1b", 512, 1e6, {"matched"}),
        ("lm1b", 512, 1e5, {"verdict"}),
        ("tinygsm", 128, 9e5, {"gsm8k"}),
    ]
