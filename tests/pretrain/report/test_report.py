import csv
import io
import json
import shutil

import numpy as np
import pytest

from pretrain.evaluation.statistics import Mean
from pretrain.formats.run_folder import RunFolder
from pretrain.report.plots import Curve, _styles
from pretrain.report.tables import Table
from tests.pretrain.report.pages import report
from tests.support import small_flags, status_of

HOSTILE = ["<script>alert(1)</script>", "=1+1", "@x", "a|b_c\\input{x}%\n", "\x1b[2J"]


def test_text_stays_text_in_every_form():
    table = Table(
        "t", HOSTILE[0], [{"text": text, "n": Mean(-1.5, 0.25)} for text in HOSTILE], HOSTILE[:1]
    )
    rows = list(csv.DictReader(io.StringIO(table.csv())))
    assert [row["text"] for row in rows[:4]] == [HOSTILE[0], "'=1+1", "'@x", HOSTILE[3]]
    assert (rows[0]["n"], rows[0]["n stderr"]) == ("-1.5", "0.25")
    assert r"a\textbar{}b\_c\textbackslash{}input\{x\}\% " in table.latex()
    assert "\n {*}a " in Table("t", "", [{"name": "*a", "n": 1}]).latex()
    assert "\x1b" not in table.text()
    assert len(table.text().splitlines()) == 4 + len(HOSTILE)


def test_a_method_has_one_colour_whatever_else_a_plot_holds():
    def colours(*methods):
        curves = [Curve(method, str(number), [], []) for number, method in enumerate(methods)]
        styles = _styles(curves, palette=["a", "b", "c"])
        return [styles[curve.label]["color"] for curve in curves]

    assert (colours("c", "a", "b", "a"), colours("c")) == (["C2", "C0", "C1", "C0"], ["C2"])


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
    gaps = {"4": [0.1, -0.1, -0.2], "2": [0.5, 0.1, -0.4], "1": [-0.1, -0.2, -0.3], "0": [1] * 3}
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
    assert (found["1"], found["0"]) == ("at least 8.00", "never")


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
def test_a_full_report_is_self_contained_and_keeps_protocols_apart(trained, tmp_path):
    for name, flags in {
        "mdlm": ["nll", "generation", "--temperatures", "0.8", "1"],
        "loopmdm": ["nll", "generation", "loops", "--loops", "1", "4"],
    }.items():
        run = shutil.copytree(trained(name), tmp_path / "runs" / name, ignore=lambda *_: ["eval"])
        amounts = ["--count", 8, "--steps", 2, "--judge", trained("ar")]
        assert status_of("eval", run, *flags, *amounts) == 0
    assert status_of("eval", run, "nll", "--count", 5) == 0
    tables, page = report(tmp_path / "out", tmp_path / "runs", "--samples", 2)

    assert all(source.startswith("data:image/png") for source in page.sources)
    assert {path.stem for path in tmp_path.glob("out/plots/*")} == {"nll", "nll-by-loops"}
    assert {path.suffix for path in tmp_path.glob("out/tables/samples.*")} == {".csv", ".tex"}
    assert {"generation-by-steps", "equal-entropy", "loops-by-time"} <= tables.keys()
    alone, together = sorted((tables["nll"], tables["nll.2"]), key=len)
    assert len(alone) == 1
    rows = {(row["run"], row["loops"]): row for row in together}
    looped, plain = rows["loopmdm", "4"], rows["mdlm", "1"]
    gap = float(looped["minus baseline (paired)"])
    assert gap == pytest.approx(float(looped["nll"]) - float(plain["nll"]))
    assert float(looped["minus baseline (paired) high"]) > gap
