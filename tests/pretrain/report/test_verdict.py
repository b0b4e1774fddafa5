"""The page's answer, on runs whose figures the tests choose."""

import json
import re
import shutil
import tracemalloc

import numpy as np
import pytest
from scipy import stats

from data_pipeline.locking import job_lock
from pretrain.formats.run_folder import RunFolder
from pretrain.report.runs import find_runs
from pretrain.report.scaling import curve_key
from tests.pretrain.report.pages import report
from tests.support import status_of

NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture
def fake(trained, tmp_path):
    """A copy of a real run, under another name and seed, with chosen figures in its summary."""

    def make(name, nll, seed=0, like="mdlm", lr=0.02, **facts):
        skipped = shutil.ignore_patterns("eval", "checkpoints")
        run = RunFolder(
            shutil.copytree(trained(like), tmp_path / f"runs/{name}-{seed}-{lr}", ignore=skipped)
        )
        recipe = run.recipe_file.read_text().replace(f'name = "{like}"', f'name = "{name}"')
        recipe = recipe.replace("seed = 0", f"seed = {seed}").replace("lr = 0.02", f"lr = {lr}")
        run.recipe_file.write_text(recipe)
        # Its record is then pieced together from the recipe and the summary.
        run.record_file.unlink()
        by_loops = dict.fromkeys(run.summary()["val_nll_by_loops"], nll)
        own = {"val_nll": nll, "val_nll_by_loops": by_loops, "epochs": 0.5}
        own |= {"val_block_nlls": [nll] * 32, "val_block_tokens": [1] * 32}
        own["val_block_nlls_by_loops"] = dict.fromkeys(by_loops, (own | facts)["val_block_nlls"])
        own |= {"unigram_nll": 6.0, "bigram_nll": 5.0}
        run.summary_file.write_text(json.dumps(run.summary() | own | facts))
        return run

    return make


def answer(tmp_path, *flags):
    tables, page = report(tmp_path / "out", tmp_path / "runs", "--samples", 0, *flags)
    return tables, page, {row["method"]: row for row in tables.get("verdict", [])}


def interval(row):
    return [float(row[f"minus the baseline {end}"]) for end in ("low", "high")]


@pytest.mark.parametrize(
    ("at_two", "nll", "loops", "outcome"),
    [
        ([3.9] * 32, 3.9, "2", "better"),
        # Two loops are the best on all the rows together, by their luck on one half alone.
        ([3.7] * 16 + [4.2] * 16, 4.15, "2 or 4", "worse"),
    ],
)
def test_a_looped_model_is_ranked_at_the_count_that_other_rows_choose(
    fake, tmp_path, at_two, nll, loops, outcome
):
    fake("mdlm", 4.0)
    blocks = {"0": [3.0] * 32, "1": [4.3] * 32, "2": at_two, "4": [4.1] * 32}
    fake("loopmdm", 4.1, like="loopmdm", val_block_nlls_by_loops=blocks)
    row = answer(tmp_path)[2]["loopmdm"]
    assert (row["S"], row["than the baseline"]) == (loops, outcome)
    figures = [float(row[key]) for key in ("val NLL", "minus the baseline")]
    assert figures == pytest.approx([nll, nll - 4])


def test_validation_keeps_each_blocks_nll_at_every_loop_count(trained):
    summary = RunFolder(trained("loopmdm")).summary()
    tokens = sum(summary["val_block_tokens"])
    nlls = {loops: sum(own) / tokens for loops, own in summary["val_block_nlls_by_loops"].items()}
    assert nlls == pytest.approx(summary["val_nll_by_loops"])
    assert sum(summary["val_block_nlls"]) / tokens == pytest.approx(summary["val_nll"])
    assert (tokens, len(set(summary["val_block_nlls"])) > 1) == (summary["validation_tokens"], True)


def test_the_interval_over_seeds_is_welchs(fake, tmp_path):
    nlls = {"mdlm": [4.0, 4.02, 4.07], "close": [3.9, 4.05], "far": [4.5, 4.51, 4.53]}
    for name, own in nlls.items():
        for seed, nll in enumerate(own):
            fake(name, nll, seed)
    tables, page, rows = answer(tmp_path)
    assert {name: row["than the baseline"] for name, row in rows.items()} == {
        "close": "not resolved",
        "mdlm": "baseline",
        "far": "worse",
    }
    for name in ("close", "far"):
        welch = stats.ttest_ind(nlls[name], nlls["mdlm"], equal_var=False)
        assert interval(rows[name]) == pytest.approx(welch.confidence_interval())
    assert any("close has the lowest" in text and "not resolved" in text for text in page.texts)
    assert "warnings" not in tables


def test_single_seeds_are_paired_by_rows_and_every_warning_is_given(fake, tmp_path):
    rows = np.random.default_rng(0).normal(4, 0.5, 32)
    better = rows - np.random.default_rng(1).normal(0.1, 0.02, 32)
    fake("mdlm", rows.mean(), val_block_nlls=rows.tolist())
    fake("idle", better.mean(), like="loopmdm", val_block_nlls=better.tolist())
    fake("poor", 5.5, epochs=3.0, val_block_nlls=[35.5, -24.5] * 16)
    collapsed = fake("narrow", 4.9)
    with collapsed.metrics_file.open("a") as file:
        file.write(json.dumps({"step": 999, "sample_entropy": 1.0, "data_entropy": 2.5}) + "\n")
    tables, _, found = answer(tmp_path)
    assert interval(found["idle"]) == pytest.approx(
        stats.ttest_rel(better, rows).confidence_interval()
    )
    assert [found[name]["than the baseline"] for name in ("idle", "poor")] == [
        "better",
        "not resolved",
    ]
    assert {row["warning"]: row["why"].rpartition(": ")[2] for row in tables["warnings"]} == {
        "Collapse": "narrow.",
        "Worse than the bigram": "poor.",
        "Loops that do nothing": "idle.",
        "Repeated data": "poor.",
        "One seed": "idle; mdlm; narrow; poor.",
    }


@pytest.mark.parametrize(("nll", "wins"), [(5.9, True), (6.1, False)])
def test_only_a_method_that_beats_the_unigram_can_win(fake, tmp_path, nll, wins):
    for seed in (0, 1):
        fake("mdlm", nll + seed / 100, seed)
        fake("worse", nll + 1 + seed / 100, seed)
    _, page, _ = answer(tmp_path)
    assert any("mdlm wins" in text for text in page.texts) == wins
    assert any("there is no verdict" in text for text in page.texts) != wins


def test_gaps_are_followed_over_budgets_and_never_taken_across_them(fake, tmp_path):
    nlls = {
        1e9: {"mdlm": [4.5, 4.52], "looped": [4.6, 4.65], "once": [4.9, 4.8]},
        4e9: {"mdlm": [4.0, 4.01], "looped": [3.8, 3.82]},
        # Without the baseline there is no gap to it.
        8e9: {"looped": [3.5, 3.51], "once": [3.6, 3.61]},
    }
    for place, (budget, methods) in enumerate(nlls.items()):
        for name, own in methods.items():
            for seed, nll in enumerate(own, 10 * place):
                fake(name, nll, seed, budget_flops=budget)
        fake("ar", 3.0, 10 * place, like="ar", budget_flops=budget)
    for name in ("mdlm", "looped"):
        fake(name, 2.0, 99, budget_flops=2e9, data_fingerprint="other text")
    tables, _, _ = answer(tmp_path)
    rows = {row["method"]: row for row in tables["gaps-by-budget"]}
    assert list(rows) == ["looped", "once"]
    assert [key for key in rows["once"] if key.endswith("FLOPs")] == ["1e+09 FLOPs", "4e+09 FLOPs"]
    assert rows["once"]["4e+09 FLOPs"] == ""
    for budget in (1e9, 4e9):
        welch = stats.ttest_ind(nlls[budget]["looped"], nlls[budget]["mdlm"], equal_var=False)
        ends = [float(rows["looped"][f"{budget:g} FLOPs {end}"]) for end in ("low", "high")]
        assert ends == pytest.approx(welch.confidence_interval())
    assert (tmp_path / "out/plots/gaps-by-budget.png").exists()


def test_models_that_see_more_of_later_turns_share_no_ranking_and_no_scaling_curve(fake, tmp_path):
    fake("mdlm", 4.0, later_tokens_in_sight=15)
    fake("blocks", 4.5, later_tokens_in_sight=3)
    tables, page, rows = answer(tmp_path)
    assert (list(rows), tables["warnings"][0]["warning"]) == (["blocks"], "Later turns are seen")
    assert "Ranked apart from the other runs: later tokens in sight = 15." in page.texts
    blocks, plain = find_runs([tmp_path / "runs"]).runs
    assert curve_key(plain) != curve_key(blocks)


def test_a_win_over_a_smaller_budget_is_called_unequal(fake, tmp_path):
    fake("mdlm", 4.0)
    fake("starved", 4.5, budget_flops=1e8)
    _, page, _ = answer(tmp_path, "--rank-together")
    assert "These runs differ in budget." in page.texts
    assert any(text.startswith("On unequal terms") for text in page.texts)


def test_blocks_of_an_earlier_release_give_no_interval_until_the_runs_are_evaluated(fake, tmp_path):
    runs = []
    for name, nll, like in (("mdlm", 4.0, "mdlm"), ("other", 4.5, "loopmdm")):
        for seed in (0, 1):
            run = fake(name, nll + seed / 100, seed, like, val_nll_by_block=[nll, nll + 0.01] * 16)
            stored = {k: v for k, v in run.summary().items() if not k.startswith("val_block")}
            run.summary_file.write_text(json.dumps(stored))
            runs.append(run)
    tables, page, rows = answer(tmp_path)
    assert rows["other"]["than the baseline"] == "not resolved"
    assert any("(no interval)" in text for text in page.texts)
    assert "No interval" in [row["warning"] for row in tables["warnings"]]

    for run in runs:
        assert status_of("eval", run.path, "nll", "--count", 64, "--draws", 1) == 0
    low, high = interval(answer(tmp_path)[2]["other"])
    assert (low + high) / 2 == pytest.approx(
        runs[2].results()[0]["nll"] - runs[0].results()[0]["nll"]
    )


@pytest.mark.parametrize(("like", "shown"), [("udlm", None), ("mdlm", 0.0)])
def test_an_undefined_accuracy_that_a_release_stored_as_zero_is_missing(fake, like, shown):
    run = fake("run", 4.0, like=like)
    (weights,) = (found.model.weights_sha256 for found in find_runs([run.path]).runs)
    result = {"format_version": 1, "task": "downstream", "data": "lambada", "protocol": {}}
    result |= {"acc": 0.0, "perplexity": 9.0, "weights_sha256": weights, "details": {}}
    run.evaluations.mkdir()
    (run.evaluations / "downstream-1.json").write_text(json.dumps(result))
    (found,) = find_runs([run.path]).runs
    assert [each.figures["acc"] for each in found.final_evaluations] == [shown]


def test_an_unfinished_baseline_is_not_replaced(fake, tmp_path):
    fake("mdlm", 4.0, status="stopped", unigram_nll=None)
    fake("first", 4.2)
    fake("second", 4.4)
    tables, page, rows = answer(tmp_path, "--baseline", "mdlm")
    assert not any("than the baseline" in row for row in rows.values())
    assert not any("multiplier" in row for row in tables["matched"])
    assert "mdlm is unfinished, so none is compared with it." in page.texts
    assert any("among the finished runs, first wins" in text for text in page.texts)


@pytest.mark.parametrize(
    "damage",
    [{"val_nll": None}, {"flops": "many"}, {"val_nll_by_loops": {}}, {"parent": {}}, {"data": 1}],
)
def test_a_damaged_run_is_listed_and_the_others_are_ranked(fake, tmp_path, damage):
    fake("mdlm", 4.0).metrics_file.write_text('{"flops": 1, "val_nll_by_loops": null}\n{"step": 2}')
    fake("summary", 3.0, **damage)
    fake("recipe", 3.0).recipe_file.write_text("")
    tables, _, rows = answer(tmp_path)
    assert list(rows) == ["mdlm"]
    assert ["is damaged" in row["why"] for row in tables["left-out"]] == [True, True]


def test_a_report_keeps_little_of_a_long_log(fake):
    run = fake("mdlm", 4.0)
    line = json.dumps({"step": 1, "flops": 1, "loss": 1.0}) + "\n"
    run.metrics_file.write_text(line * 20_000 + run.metrics_file.read_text())
    (found,) = find_runs([run.path]).runs
    tracemalloc.start()
    flops, _ = found.curve("1")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(flops), peak < run.metrics_file.stat().st_size / 10) == (2, True)


def test_running_jobs_are_marked_and_unreadable_ones_listed(fake, tmp_path):
    live = fake("live", 4.0, status="running")
    shutil.rmtree(live.model)
    first = next(line for line in live.metrics() if "val_nll" in line)
    live.metrics_file.write_text(json.dumps(first) + '\n{"step": ')
    fake("cut", 4.0).summary_file.write_text("{")
    with job_lock(live.lock_file):
        tables, page, rows = answer(tmp_path)
    assert (rows, "No run is finished, so there is no verdict yet." in page.texts) == ({}, True)
    (standing,) = tables["runs"]
    assert (standing["state"], float(standing["val NLL"])) == ("running", first["val_nll"])
    assert (tmp_path / "out/plots/nll.png").exists()

    done = fake("mdlm", 4.0)
    done.evaluations.mkdir()
    (done.evaluations / "nll-1.json").write_text('{"format_version": 1}')
    tables, _, rows = answer(tmp_path)
    assert list(rows) == ["mdlm"]
    assert [row["state"] for row in tables["runs"]] == ["finished", "dead"]
    assert [row["path"].rpartition("/")[2] for row in tables["left-out"]] == [
        "cut-0-0.02",
        "nll-1.json",
    ]


def test_no_finished_run_vanishes_without_a_word(fake, trained, tmp_path):
    for seed in (0, 1):
        fake("mdlm", 4.0, seed, status="stopped")
    other_rate = fake("mdlm", 4.1, seed=2, lr=0.01).path
    shutil.copytree(other_rate, tmp_path / "runs/twin")
    shutil.copytree(other_rate, tmp_path / "runs/deeper/run")
    shutil.copytree(trained("sdtt") / "teacher", tmp_path / "runs/student/teacher")
    tables, page, rows = answer(tmp_path)
    assert list(rows) == ["mdlm (optimizer.lr = 0.01)"]
    assert (
        "runs/twin" in {row["warning"]: row["why"] for row in tables["warnings"]}["Repeated runs"]
    )
    assert [row["path"] for row in tables["left-out"]] == [str(tmp_path / "runs/deeper")]
    assert "the teacher of student" in page.texts


def test_learning_rates_with_fewer_seeds_are_a_search_and_are_not_ranked(fake, tmp_path):
    def ranking_and_warnings():
        tables, _, rows = answer(tmp_path)
        about_rates = (row for row in tables["warnings"] if row["warning"] == "Learning rate")
        return list(rows), " ".join(row["why"] for row in about_rates)

    first = fake("mdlm", 4.0)
    fake("mdlm", 4.1, lr=0.01)
    ranking = ["mdlm (optimizer.lr = 0.02)", "mdlm (optimizer.lr = 0.01)"]
    assert ranking_and_warnings() == (ranking, "")
    # The second seed of the chosen rate must not enter the comparison of rates.
    fake("mdlm", 4.5, seed=1)
    assert ranking_and_warnings() == (["mdlm"], "The highest rate that mdlm tried is its best.")
    assert [row["val NLL"] for row in answer(tmp_path)[0]["runs"]] == ["4.0", "4.5", "4.1"]
    shutil.rmtree(first.path)
    fake("mdlm", 4.5, seed=2)
    _, warnings = ranking_and_warnings()
    assert ("0.01 did better than" in warnings, "share no seed" in warnings) == (True, True)


@pytest.mark.slow
def test_milestones_are_followed_over_training(trained, tmp_path):
    runs = [
        RunFolder(shutil.copytree(run, tmp_path / "runs" / str(seed)))
        for seed in (0, 1)
        for run in [trained("loopmdm", seed=seed, checkpoint__milestones=(0.25, 0.5))]
    ]
    for run in runs:
        assert (
            status_of("eval", run.path, "nll", "--milestones", "--count", 8, "--seeds", 0, 1) == 0
        )
    tables, _, _ = answer(tmp_path)
    shown = {row["share of the budget"]: float(row["nll"]) for row in tables["nll-over-training"]}
    logged = {run: {line["step"]: line["flops"] for line in run.metrics()} for run in runs}
    by_run = [sorted(run.results(), key=lambda result: result["step"]) for run in runs]
    for run, results in zip(runs, by_run, strict=True):
        assert all(each["training_flops"] == logged[run][each["step"]] for each in results)
    nlls = np.reshape([[each["nll"] for each in results] for results in by_run], (2, 3, 2))
    assert [shown[share] for share in ("0.25", "0.5", "1.0")] == pytest.approx(nlls.mean((0, 2)))
    assert (tmp_path / "out/plots/nll-over-training.png").exists()


@pytest.mark.slow
def test_forty_methods_make_a_short_page_in_a_browser(fake, tmp_path, browser_page):
    for number in range(39):
        fake(f"method-{number}", 4 + number / 100)
    fake(NAME, 3.0)
    answer(tmp_path)
    page = browser_page
    page.goto((tmp_path / "out/index.html").as_uri())
    headline = page.locator(".headline")
    assert (NAME in headline.inner_text(), headline.bounding_box()["y"] < 300) == (True, True)
    assert page.locator("img").first.evaluate("image => image.naturalHeight") < 1000
    assert page.evaluate("document.body.scrollHeight") < 2500
    details = page.locator("details:has(table)").first
    assert not details.locator("table").first.is_visible()
    details.locator("summary").click()
    assert details.locator("table").first.is_visible()


@pytest.mark.parametrize(("exact", "outcome"), [(3.0, "not known"), (4.5, "worse")])
def test_an_exact_nll_is_a_reference_and_never_the_winner(fake, tmp_path, exact, outcome):
    fake("mdlm", 4.0)
    fake("other", 4.2)
    fake("ar", exact, like="ar")
    _, page, rows = answer(tmp_path)
    assert [(name, row["rank"]) for name, row in rows.items()] == [
        ("mdlm", "1"),
        ("other", "2"),
        ("ar", "reference"),
    ]
    assert rows["ar"]["than the baseline"] == outcome
    (headline,) = (text for text in page.texts if "mdlm wins" in text)
    assert ("The bound of mdlm beats it" in headline) == (exact > 4)


def store_few_steps(run, nlls, *, sampler, calls, loops=1):
    summary = run.summary()
    protocol = {"sampler": sampler, "steps": calls, "loops": loops, "adaptive": None, "draws": 1}
    protocol |= {"temperature": 1.0, "top_p": 1.0, "rows": 32, "data_fingerprint": "same"}
    result = {
        "format_version": 1,
        "task": "few-step",
        "protocol": protocol,
        "weights_sha256": json.loads((run.model / "config.json").read_text())["weights_sha256"],
        "details": {"row_nlls": [*nlls], "row_tokens": [1] * 32, "row_blocks": [*range(32)]},
        "data": "text",
        "nll": float(np.mean(nlls)),
        "stderr": 0.1,
        "perplexity": 1.0,
        "bound": sampler == "ancestral",
        "takes_steps": True,
        "network_calls": float(calls),
        "flops": float(calls * summary["length"] * summary["inference_flops_by_loops"][str(loops)]),
    }
    run.evaluations.mkdir(exist_ok=True)
    (run.evaluations / f"few-step-{sampler}{calls}{loops}.json").write_text(json.dumps(result))


@pytest.mark.parametrize(
    "damage",
    [{"nll": float("nan")}, {"flops": "many"}, {"details": {}}, {"protocol": []}],
)
def test_a_damaged_evaluation_is_listed_and_gives_no_verdict(fake, tmp_path, damage):
    run = fake("mdlm", 4.0)
    store_few_steps(run, [4.0] * 32, sampler="spread", calls=4)
    (file,) = run.result_files()
    file.write_text(json.dumps(json.loads(file.read_text()) | damage))
    tables, _, _ = answer(tmp_path)
    assert ("few-steps" in tables, "is damaged" in tables["left-out"][0]["why"]) == (False, True)


@pytest.mark.draws
def test_the_few_step_verdict_counts_calls_and_then_flops(fake, tmp_path):
    rows = np.random.default_rng(0).normal(4, 0.5, 32)
    spread = rows - np.random.default_rng(1).normal(0.3, 0.05, 32)
    plain, looped = fake("mdlm", 4.0), fake("looped", 4.1, like="loopmdm")
    store_few_steps(plain, rows, sampler="ancestral", calls=4)
    store_few_steps(plain, spread, sampler="spread", calls=4)
    store_few_steps(plain, rows - 2, sampler="ancestral", calls=32)
    store_few_steps(looped, spread - 0.1, sampler="spread", calls=4, loops=4)
    store_few_steps(looped, spread + 0.1, sampler="spread", calls=1, loops=4)
    store_few_steps(fake("ar", 3.0, like="ar"), rows - 3, sampler="left-to-right", calls=62)
    tables, page, _ = answer(tmp_path)
    frontier = [row["method and sampler"] for row in tables["speed-and-quality"]]
    assert frontier == ["looped, spread, S = 4", "looped, spread, S = 4", "ar, left-to-right"]

    def within(limit):
        return [row for row in tables["few-steps"] if row["within"] == limit]

    by_calls, by_flops = within("4 network calls"), within("the FLOPs of 4 plain calls")
    names = ["looped, spread, S = 4", "mdlm, spread", "mdlm, ancestral"]
    assert [row["method and sampler"] for row in by_calls] == names
    assert [row["method and sampler"] for row in by_flops] == [names[1], names[0], names[2]]
    assert [
        float(by_flops[2][f"minus the best {end}"]) for end in ("low", "high")
    ] == pytest.approx(stats.ttest_rel(rows, spread).confidence_interval())
    assert any("Within 4 network calls, looped, spread, S = 4 leads: " in t for t in page.texts)
    assert (tmp_path / "out/plots/few-steps-by-network-calls.png").exists()


def test_a_setting_that_only_single_trials_share_stays_in_their_labels(fake, tmp_path):
    for seed in range(3):
        fake("mdlm", 4.0, seed)
    for seed, dropout in [(3, 0.25), (4, 0.5)]:
        recipe = fake("mdlm", 4.1, seed, lr=0.01).recipe_file
        recipe.write_text(re.sub(r"dropout = .*", f"dropout = {dropout}", recipe.read_text()))
    _, _, rows = answer(tmp_path)
    assert ["optimizer.lr = 0.01" in label for label in rows] == [False, True, True]
