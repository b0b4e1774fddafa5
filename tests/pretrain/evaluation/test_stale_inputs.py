"""What lies at a path may have changed since a run trained, or since an evaluation stopped."""

import json
import shutil
import sys

import pytest

import data_pipeline
from pretrain.formats.run_folder import RunFolder
from tests.support import error_of, output_of, status_of

pytestmark = pytest.mark.slow

TASK = """
from weights import WEIGHT

def task(context):
    (value,) = context.map(lambda items: [WEIGHT], [0], batch=1, name=["weight"])
    return {"results": [context.keep("weight", {}, {"weight": value})]}
"""


@pytest.fixture
def run(trained, tmp_path):
    skipped = shutil.ignore_patterns("eval")
    return RunFolder(shutil.copytree(trained("mdlm"), tmp_path / "run", ignore=skipped))


def test_data_that_was_prepared_again_is_not_taken_for_the_runs_own(
    run, book, tokenizer, packed, tmp_path, capsys
):
    data_pipeline.prepare([book], tmp_path / "data", tokenizer, val_fraction=0.5)
    run.summary_file.write_text(json.dumps(run.summary() | {"data": [str(tmp_path / "data")]}))
    message = error_of(capsys, "eval", run.path, "nll")
    assert "prepared again" in message
    assert "--data" in message
    assert status_of("eval", run.path, "nll", "--count", 4, "--data", packed) == 0


def test_a_resumed_evaluation_keeps_its_samples_but_not_an_old_judges_scores(
    run, trained, tmp_path, capsys
):
    # The task `sudoku` fails on text, and so the journals stay.
    flags = ["--count", 4, "--steps", 2, "--judge", tmp_path / "judge", "--json"]
    for judge in (trained("ar"), trained("ar", budget__flops=2e8)):
        shutil.rmtree(tmp_path / "judge", ignore_errors=True)
        shutil.copytree(judge / "model", tmp_path / "judge")
        capsys.readouterr()
        assert status_of("eval", run.path, "generation", "sudoku", *flags) == 2
    printed = capsys.readouterr()
    (resumed,) = json.loads(printed.out)["generation"]["results"]
    (fresh,) = output_of(capsys, "eval", run.path, "generation", *flags)["results"]
    assert resumed["perplexity"] == fresh["perplexity"]
    assert printed.err.count("were done before") == 1


def test_a_resumed_evaluation_runs_a_plugins_new_code(run, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "weighing.py").write_text(TASK)
    for weight in (1, 22):
        (tmp_path / "weights.py").write_text(f"WEIGHT = {weight}")
        assert status_of("eval", run.path, "weighing:task", "sudoku") == 2
        del sys.modules["weighing"], sys.modules["weights"]
        assert [result["weight"] for result in run.results()] == [weight]
