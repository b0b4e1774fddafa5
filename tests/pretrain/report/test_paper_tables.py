import re
from types import SimpleNamespace

import pytest

from pretrain.experiments.sweep import read_sweep
from pretrain.flops import Accountant, Passes
from pretrain.recipe.resolve import resolve
from pretrain.report.paper_tables import paper_tables
from pretrain.report.sections import _published_for, _shown
from pretrain.report.seeds import over_seeds
from pretrain.report.tables import shown


def cells(table):
    return [[shown(row.get(key)) for key in table.headings] for row in table.rows]


def scored(task, acc, loops=1, examples=9, **more):
    protocol = {"loops": loops, "adaptive": None, "examples": examples, "harness_task": task}
    return {
        "data": task,
        "acc": acc,
        "acc_stderr": 0.3,
        "protocol": protocol,
        "details": {},
        **more,
    }


def test_tasks_are_columns_and_only_a_full_row_has_an_average():
    seeds = {0: [scored("a", 0.2), scored("b", 0.8)], 1: [scored("a", 0.4), scored("b", 0.4)]}
    members = [*over_seeds("x", seeds), ("y", scored("a", 0.1, loops=6, acc_norm=0.5))]
    (table,) = paper_tables("downstream", members, own_data=())
    assert table.headings == ["method", "a", "b", "average"]
    assert cells(table) == [
        ["x", "30.0 ± 10.0", "60.0 ± 20.0", "45.0 ± 5.0"],
        ["y, S = 6", "50.0", "", ""],
    ]
    (table,) = paper_tables("downstream", [*members, ("z", scored("a", 1, examples=2))], None)
    assert "a (protocol 2)" in table.headings


def test_an_average_counts_neither_a_groups_tasks_nor_an_undefined_accuracy():
    members = [("x", scored("a", 0.2)), ("x", scored("both", 0.6)), ("y", scored("a", None))]
    members += [("x", scored("part", 0.9, group="both")), ("y", scored("both", 0.5))]
    (table,) = paper_tables("downstream", members, own_data=())
    assert [row[-1] for row in cells(table)] == ["40.0 ± 21.2", ""]


def sampled(steps, perplexity, **protocol):
    usual = {"sampler": "ancestral", "steps": steps, "loops": 1, "temperature": 1}
    figures = {"perplexity": perplexity, "entropy": 5.25, "data_entropy": 5.5, "collapsed": False}
    return figures | {"takes_steps": "sampler" not in protocol, "protocol": usual | protocol}


def test_steps_are_columns_and_a_cooled_row_says_so():
    members = [
        ("a", sampled(64, 70.0)),
        ("a", sampled(8, 90.0)),
        ("b", sampled(8, 50.0, temperature=0.5)),
    ]
    (table,) = paper_tables("generation", members, own_data=())
    assert table.headings == ["method", "8 steps", "64 steps"]
    assert cells(table) == [
        ["a", "90.0 / 5.25", "70.0 / 5.25"],
        ["b, temperature = 0.5", "50.0 / 5.25", ""],
    ]
    assert table.csv().splitlines()[0].startswith("method,8 steps perplexity,")


@pytest.mark.parametrize(("pairs", "count"), [([], 1), (["model.width=96"], 0)])
def test_published_figures_stand_only_beside_the_papers_network(tmp_path, pairs, count):
    sweep = read_sweep(
        "paper-loopmdm", tmp_path, assignments=pairs, only=["mdlm,corpus=openwebtext"]
    )
    (point,) = sweep.points
    run = SimpleNamespace(recipe=resolve(point.flags, None)[0], corpora="openwebtext")
    figures = _published_for(
        SimpleNamespace(baseline=SimpleNamespace(runs=[run])), sweep.file.published
    )
    ours = list(paper_tables("generation", [("mdlm", sampled(64, 70.0))], own_data=()))
    _, *theirs = _shown(ours, figures)
    assert [table.rows[0]["1024 steps"] for table in theirs] == ["42.56 ± 1.09"] * count


def test_the_papers_budgets_are_its_baselines_steps_and_each_gets_its_own_figures(tmp_path):
    sweep = read_sweep("paper-loopmdm", tmp_path, only=["mdlm", "tinygsm-14,seed=0"])
    found = []
    for point in sweep.points:
        corpus = re.search(r"corpus=([\w-]+)", point.name)[1]
        recipe = resolve(point.flags, None)[0]
        vocab = {"lm1b": 30_522, "tinygsm": 151_645}.get(corpus, 50_258)
        step = Accountant(recipe.network(vocab, None)).charged(Passes(recipe.batch.size), loops=1)
        run = SimpleNamespace(recipe=recipe, corpora=corpus)
        group = SimpleNamespace(baseline=SimpleNamespace(runs=[run]))
        tables = {each.beside for each in _published_for(group, sweep.file.published)}
        found.append((corpus, recipe.batch.size, recipe.budget.flops / step, tables))
    assert found == [
        ("openwebtext", 512, 1e6, {"matched", "generation-by-steps", "zero-shot-by-corpus"}),
        ("fineweb-edu", 512, 1e6, {"matched", "downstream-by-task"}),
        ("lm1b", 512, 1e6, {"matched"}),
        ("lm1b", 512, 1e5, {"verdict"}),
        ("tinygsm", 128, 9e5, {"gsm8k"}),
    ]
