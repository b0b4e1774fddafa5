"""A sweep from its file to its report, on the Markov chain."""

import csv
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from data_pipeline.cli import main as data_pipeline
from data_pipeline.locking import job_lock
from data_pipeline.manifest import read_manifest
from pretrain.cli.main import main
from pretrain.evaluation.toys import true_nlls
from pretrain.experiments.sweep import read_sweep
from pretrain.experiments.sweep_evaluations import evaluate_due
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.resolve import resolve
from tests.support import error_of, stored_ids, wait_until

SWEEP = """
data = "{data}"
out = "out"
set = {{ size = "markov", flops = 2e9, validation.rows = 32, validation.count = 1 }}

[[grid]]
recipe = "mdlm"
optimizer.lr = [1e-5, 0.002]

[[grid]]
recipe = "mdlm"
optimizer.lr = 0.002
seed = [1, 2]
eval = ["markov --steps 2 --count 16", "nll --count 16"]
"""


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    out = tmp_path_factory.mktemp("markov")
    assert data_pipeline(["markov", "--out", str(out), "--count", "6000"]) == 0
    return out


def test_the_walks_follow_the_chain_in_the_manifest(chain):
    transitions, walks = (
        np.array(read_manifest(chain).settings["transitions"]),
        np.array(stored_ids(chain)),
    )
    states, expected = np.full(32, 1 / 32), np.log(32)
    for _ in range(31):
        expected -= states @ (transitions * np.log(transitions)).sum(1)
        states = states @ transitions
    nlls = true_nlls(transitions, walks)
    assert nlls.mean() == pytest.approx(expected / 32, abs=3 * nlls.std() / len(nlls) ** 0.5)
    assert true_nlls(transitions, np.array([[1, 0, 33]]))[0] == pytest.approx(
        (np.log(32) - 2 * np.log(transitions.min())) / 3
    )


@pytest.mark.slow
def test_a_sweep_is_shared_evaluated_once_and_averaged_over_seeds(chain, packed, tmp_path, capsys):
    (file := tmp_path / "study.toml").write_text(SWEEP.format(data=chain))
    runs = [RunFolder(tmp_path / f"out/mdlm,optimizer.lr=0.002,seed={seed}") for seed in (1, 2)]
    with job_lock(runs[0].lock_file):
        assert main(["sweep", "submit", "--local", str(file)]) == 0
    assert [run.finished for run in runs] == [False, True]
    assert main(["sweep", "submit", "--local", str(file)]) == 0
    assert main(["sweep", "report", str(file)]) == 0

    def table(name):
        return list(
            csv.DictReader((tmp_path / f"out/report/tables/{name}.csv").read_text().splitlines())
        )

    each = [r["perplexity"] for run in runs for r in run.results() if r["task"] == "markov"]
    (row,) = table("markov")
    assert [
        float(row[key]) for key in ("seeds", "perplexity", "perplexity stderr")
    ] == pytest.approx([2, np.mean(each), np.ptp(each) / 2])
    assert [(row["method"], row["seeds"]) for row in table("matched")] == [("mdlm", "3")]
    assert [row["method"] for row in table("runs")][2:] == ["mdlm", "mdlm (optimizer.lr = 1e-05)"]

    # A deleted result comes back, from the data's new place.
    (lost,) = runs[0].evaluations.glob("nll-*")
    lost.unlink()
    moved = shutil.copytree(chain, tmp_path / "moved")
    assert len(table("samples")) == 1
    assert main(["sweep", "report", str(file), "--data", str(moved), "--samples", "0"]) == 0
    assert not (tmp_path / "out/report/tables/samples.csv").exists()
    assert json.loads(lost.read_text())["data"] == "moved"
    assert "trained on other data" in error_of(capsys, "sweep", "report", file, "--data", packed)

    stored = json.dumps(runs[0].results())
    file.write_text(file.read_text().replace('"nll --count 16"', '"sudoku"'))
    capsys.readouterr()
    assert main(["sweep", "report", str(file)]) == 2
    assert capsys.readouterr().err.count("sudoku needs a model") == 2
    assert json.dumps(runs[0].results()) == stored

    # Neither of two commands can finish its point until the other has begun one.
    points, begun = read_sweep(str(file), tmp_path).points, []

    def evaluate(run, _line):
        begun.append(run)
        wait_until(lambda: len(begun) > 1, seconds=30)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(evaluate_due, [points] * 2, [evaluate] * 2)) == [[], []]
    assert sorted(begun) == [run.path for run in runs]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('"nl"', "did you mean 'nll'"),
        ('"nll --loops x"', "whole number"),
        ("[1]", "tasks and flags"),
        ('"nll \'"', "quotation"),
    ],
)
def test_a_mistaken_evaluation_is_refused_before_training(tmp_path, capsys, line, message):
    (file := tmp_path / "study.toml").write_text(f"[grid]\neval = {line}")
    assert message in error_of(
        capsys, "sweep", "submit", "--local", file, "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


def test_a_report_on_several_ranks_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "one rank" in error_of(capsys, "sweep", "report", "study-markov")


def test_set_changes_every_point_and_may_not_merge_them(tmp_path, capsys):
    (file := tmp_path / "study.toml").write_text(SWEEP.format(data="none"))
    points = read_sweep(str(file), tmp_path, assignments=["budget.steps=3"]).points
    assert {resolve(point.flags)[0].budget.steps for point in points} == {3}
    assert "varies seed" in error_of(capsys, "sweep", "plan", file, "--set", "seed=4")
