import csv
import io
import json
import shutil

import numpy as np
import pytest

from pretrain.evaluation.statistics import Mean
from pretrain.formats.run_folder import RunFolder
from pretrain.report.by_loops import loop_curves
from pretrain.report.frontiers import entropy_panels, frontier
from pretrain.report.results import result_tables
from pretrain.report.seeds import over_seeds
from pretrain.report.tables import Table
from pretrain.report.training_results import flops_to_reach
from tests.pretrain.report.pages import Page, report
from tests.support import from_hub, small_flags, status_of

HOSTILE = ["<script>alert(1)</script>", "=1+1", "@x", "a|b_c\\input{x}%\n", "\x1b[2J"]


def test_text_stays_text_in_every_form():
    table = Table(
        "t", HOSTILE[0], [{"text": text, "n": Mean(-1.5, 0.25)} for text in HOSTILE], HOSTILE[:1]
    )
    page = Page(table.html())
    assert "script" not in page.tags
    assert set(HOSTILE[:4]) <= set(page.texts)
    rows = list(csv.DictReader(io.StringIO(table.csv())))
    assert [row["text"] for row in rows[:4]] == [HOSTILE[0], "'=1+1", "'@x", HOSTILE[3]]
    assert (rows[0]["n"], rows[0]["n stderr"]) == ("-1.5", "0.25")
    assert r"a\textbar{}b\_c\textbackslash{}input\{x\}\% " in table.latex()
    assert r"| a\|b\_c\\input{x}%<br> " in table.markdown()
    assert "\n {*}a " in Table("t", "", [{"name": "*a", "n": 1}]).latex()
    assert "\x1b" not in table.text()
    assert len(table.text().splitlines()) == 4 + len(HOSTILE)


def test_flops_to_reach_a_goal():
    curve = [10.0, 20.0, 30.0], [5.0, 4.0, 3.0]
    assert [flops_to_reach(*curve, goal) for goal in (6, 3.75, 3, 2.9)] == [10, 22.5, 30, None]


def test_the_frontier_leaves_out_beaten_cooled_and_collapsed_results():
    cells = [
        (1, 90, 1, False),
        (2, 95, 1, False),
        (3, 10, 0.5, False),
        (4, 5, 1, True),
        (5, 60, 1, False),
    ]
    results = [
        {
            "flops": flops,
            "perplexity": ppl,
            "collapsed": collapsed,
            "protocol": {"temperature": heat, "top_p": 1},
        }
        for flops, ppl, heat, collapsed in cells
    ]
    assert [result["flops"] for result in frontier(results, "flops")] == [1, 5]


def test_entropy_lines_join_only_temperatures():
    def result(entropy, **protocol):
        usual = {"sampler": "ancestral", "steps": 4, "loops": 1, "temperature": 1}
        figures = {"entropy": entropy, "perplexity": 9, "perplexity_stderr": None}
        return figures | {"takes_steps": "sampler" not in protocol, "protocol": usual | protocol}

    def drawn(members):
        panels = entropy_panels(members)
        return {title: [(c.label, c.x) for c in curves] for title, curves in panels.items()}

    ar = "ar", result(5, sampler="left-to-right")
    warm = [("a", result(2)), ("a", result(3, loops=2)), ("a", result(4, steps=8)), ar]
    assert drawn(warm) == {
        "steps: 4": [("a, loops = 1", [2]), ("a, loops = 2", [3]), ("ar", [5])],
        "steps: 8": [("a, loops = 1", [4]), ("ar", [5])],
    }
    assert drawn([*warm, ("a", result(1, temperature=0.5))]) == {
        "steps: 4": [("a, loops = 1", [1, 2]), ("a, loops = 2", [3]), ("ar", [5])]
    }
    assert drawn([ar]) == {"steps: any": [("ar", [5])]}


def nll_result(nll, loops=1, draws=8, **more):
    protocol = {"loops": loops, "adaptive": None, "draws": draws}
    details = {"row_nlls": [nll, nll], "row_tokens": [1, 1], "row_blocks": [0, 1]}
    return {"nll": nll, "stderr": 0.0, "protocol": protocol, "details": details, **more}


def test_a_line_joins_equal_seeds_and_draws_and_only_a_plain_network_is_level():
    seeds = {0: [nll_result(5), nll_result(4, 3)], 1: [nll_result(7), nll_result(6, 3)]}
    seeds[1].append(nll_result(1, 2))
    members = [*over_seeds("a", seeds), ("plain", nll_result(9)), ("b", nll_result(8))]
    members += [("c", nll_result(2, draws=1)), ("c", nll_result(3, draws=2))]
    assert {c.label: (c.x, c.y) for c in loop_curves("nll", members, {"plain"})} == {
        "a": ([1, 3], [6, 5]),
        "a, seed 1": ([2], [1]),
        "plain": ([1, 3], [9, 9]),
        "b": ([1], [8]),
        "c, draws = 1": ([1], [2]),
        "c, draws = 2": ([1], [3]),
    }


def test_differences_are_from_the_trained_depth_and_pair_the_seeds_of_one_method():
    looped = {seed: [nll_result(5 + 2 * seed + s, s) for s in (1, 4, 8)] for seed in (0, 1)}
    other = {seed: [nll_result(3 + 6 * seed)] for seed in (0, 1)}
    (table,) = result_tables("nll", [*over_seeds("a", looped), *over_seeds("b", other)], ("a", 4))
    assert [row.get("minus baseline (paired)") for row in table.rows] == [
        (-3, 0),
        None,
        (4, 0),
        pytest.approx((-4, np.hypot(1, 3))),
    ]


def test_a_figure_that_some_seeds_lack_is_not_given_as_their_mean():
    ((_, merged),) = over_seeds("a", {0: [nll_result(1, repeat_nll=0.5)], 1: [nll_result(2)]})
    assert (merged["nll"], merged["repeat_nll"]) == (1.5, None)


def test_one_slow_evaluation_does_not_set_a_methods_seconds():
    ((_, merged),) = over_seeds("a", {n: [nll_result(1, seconds=n)] for n in (1, 2, 90)})
    assert merged["seconds"] == 2


def test_seeds_are_averaged_and_unmatched_runs_are_kept_apart(trained, tmp_path):
    seeds, other = [trained("mdlm"), trained("mdlm", seed=1)], trained("ar", budget__flops=2e8)
    tables, page = report(tmp_path, *seeds, other, "--samples", 0)
    nlls, (good,) = [RunFolder(run).summary()["val_nll"] for run in seeds], tables["matched"]
    assert (good["method"], good["seeds"]) == ("mdlm", "2")
    assert (float(good["val NLL"]), float(good["val NLL stderr"])) == pytest.approx(
        (np.mean(nlls), np.ptp(nlls) / 2)
    )
    assert [row["method"] for row in tables["matched.2"]] == ["ar"]
    assert "Ranked apart from the other runs: budget = 2e+08." in page.texts

    tables, page = report(tmp_path, *seeds, other, "--samples", 0, "--rank-together")
    assert ("matched.2" in tables, len(tables["matched"])) == (False, 2)
    assert "These runs differ in budget." in page.texts


def test_the_multiplier_is_the_baselines_flops_over_those_that_reach_its_nll(trained, tmp_path):
    baseline = RunFolder(trained("mdlm")).summary()
    run = RunFolder(shutil.copytree(trained("loopmdm"), tmp_path / "loopmdm"))
    # Above the goal by these nats at 1/8, 3/8 and all of the baseline's FLOPs.
    gaps = {"4": [0.1, -0.1, -0.2], "2": [0.5, 0.1, -0.4], "1": [-0.1, -0.2, -0.3]}
    lines = [
        {
            "flops": baseline["flops"] * share,
            "val_nll_by_loops": {s: baseline["val_nll"] + gaps[s][index] for s in gaps},
        }
        for index, share in enumerate([1 / 8, 3 / 8, 1])
    ]
    run.metrics_file.write_text("\n".join(map(json.dumps, lines)))
    tables, _ = report(tmp_path / "out", trained("mdlm"), run.path, "--samples", 0)
    found = {row["S"]: row["multiplier"] for row in tables["matched"] if row["method"] == "loopmdm"}
    assert (float(found["4"]), float(found["2"])) == pytest.approx((4, 2))
    assert found["1"] == "at least 8.00"


@pytest.mark.slow
def test_learning_rates_with_fewer_seeds_are_shown_as_a_search(trained, tmp_path):
    first, slow = trained("mdlm"), trained("mdlm", optimizer__lr=1e-4)
    tables, _ = report(tmp_path, first, slow, "--samples", 0)
    assert "search" not in tables
    assert [(row["method"], row["multiplier"]) for row in tables["matched"]] == [
        ("mdlm (optimizer.lr = 0.02)", "baseline"),
        ("mdlm (optimizer.lr = 0.0001)", "never"),
    ]
    warnings = {row["warning"]: row["why"] for row in tables["warnings"]}
    assert "lr = 0.0001" in warnings["No better than the unigram"]

    tables, _ = report(tmp_path, slow, first, trained("mdlm", seed=1), "--samples", 0)
    assert [(row["method"], row["seeds"]) for row in tables["matched"]] == [("mdlm", "2")]
    (search,) = tables["search"]
    assert (search["chosen"], search["warning"]) == ("0.02", "the highest rate is the best")
    # The second seed of the chosen rate must not enter the comparison of rates.
    assert [float(search[lr]) for lr in ("0.0001", "0.02")] == [
        RunFolder(run).summary()["val_nll"] for run in (slow, first)
    ]

    others = (trained("mdlm", seed=seed) for seed in (1, 2))
    assert "share no seed" in report(tmp_path, slow, *others)[0]["search"][0]["warning"]
    tables, _ = report(tmp_path, first, slow, trained("mdlm", optimizer__lr=1e-4, seed=1))
    assert "0.02 did better than the chosen rate" in tables["search"][0]["warning"]


@pytest.mark.slow
def test_looped_seeds_of_equal_steps_are_averaged_only_on_request(packed, tmp_path):
    for seed in (0, 1):
        flags = small_flags(packed, {"budget.steps": 5, "seed": seed})
        assert status_of("train", *flags, "--out", tmp_path / f"runs/{seed}") == 0
    assert "matched.2" in report(tmp_path / "out", tmp_path / "runs")[0]
    tables, _ = report(tmp_path / "out", tmp_path / "runs", "--rank-together")
    assert {row["seeds"] for row in tables["matched"]} == {"2"}


@pytest.mark.slow
@pytest.mark.draws
def test_a_full_report_is_self_contained_and_pairs_its_errors(trained, tmp_path):
    from_hub("distilgpt2", "config.json")
    runs = {}
    for name, flags in {
        "mdlm": ["nll", "generation", "--temperatures", "0.8", "1"],
        "loopmdm": ["nll", "generation", "loops"],
        "sudoku": ["sudoku"],
        "moons": ["moons"],
    }.items():
        runs[name] = shutil.copytree(
            trained(name), tmp_path / "runs" / name, ignore=lambda *_: ["eval"]
        )
        amounts = ["--count", 8] + ([] if name == "sudoku" else ["--steps", 2])
        amounts += ["--judge", "distilgpt2"] if "generation" in flags else []
        assert status_of("eval", runs[name], *flags, *amounts) == 0
    assert status_of("eval", runs["loopmdm"], "nll", "--count", 5) == 0
    tables, page = report(tmp_path / "out", tmp_path / "runs", "--samples", 2)

    assert all(source.startswith("data:image/png") for source in page.sources)
    plots = {path.stem for path in tmp_path.glob("out/plots/*")}
    assert {"nll", "equal-flops", "equal-seconds", "perplexity-entropy", "sudoku", "moons"} <= plots
    assert ("sudoku-by-loops" in plots, "nll-by-loops" in plots) == (True, True)
    assert {path.suffix for path in tmp_path.glob("out/tables/samples.*")} == {
        ".csv",
        ".html",
        ".md",
        ".tex",
    }
    alone, (looped, plain) = sorted((tables["nll-1"], tables["nll-2"]), key=len)
    assert len(alone) == 1
    assert float(looped["minus baseline (paired)"]) == pytest.approx(
        float(looped["nll"]) - float(plain["nll"])
    )
    assert float(looped["minus baseline (paired) stderr"]) < float(looped["nll stderr"])
