"""Files in every released format open whole. Never regenerate a fixture: add the next version's."""

import json
import shutil

import pytest
import torch

import data_pipeline
import pretrain
from pretrain.cli.main import main
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import flatten, read_toml
from tests.pretrain.report.pages import report
from tests.support import ROOT, assignments, error_of, status_of, stored_ids


@pytest.fixture(params=sorted(path.name for path in ROOT.glob("tests/fixtures/v*")))
def stored(request, tmp_path):
    """A copy of one version's files, and what that version computed from them."""
    folder = shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "stored")
    return folder, json.loads((folder / "expected.json").read_text())


def test_shards_hold_their_documents(stored):
    folder, expected = stored
    assert data_pipeline.verify(folder / "data") == []
    documents, vocabulary = stored_ids(folder / "data"), pretrain.load(folder / "model").vocabulary
    assert [vocabulary.decode(ids[:-1]) for ids in documents] == expected["documents"]


def test_a_model_computes_and_samples_what_it_did(stored):
    folder, expected = stored
    model = pretrain.load(folder / "model", "cpu")
    (sample,) = model.generate(steps=4)
    assert sample.ids == expected["sample"]
    hidden = model.network(torch.tensor([sample.ids]), loops=2)
    assert hidden[0, 3].tolist() == pytest.approx(expected["hidden"], abs=1e-4)


def test_a_stopped_run_resumes_to_the_end_that_it_would_have_had(stored):
    folder, expected = stored
    run = RunFolder(folder / "run")
    assert (run.summary()["status"], run.summary()["steps"]) == ("stopped", 4)
    flags = ["--recipe", run.recipe_file, "--data", folder / "data", "--out", run.path]
    assert main(["train", *map(str, flags)]) == 0
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected["losses"], rel=1e-4)
    assert run.summary()["val_nll"] == pytest.approx(expected["val_nll"], rel=1e-4)
    assert run.summary()["flops"] == expected["flops"]


def test_a_report_shows_the_stored_evaluations(stored, tmp_path):
    folder, expected = stored
    results = RunFolder(folder / "evaluated").results()
    tables, _ = report(tmp_path / "page", folder / "evaluated", "--samples", 0)
    shown = {int(row["loops"]): float(row["nll"]) for row in tables["nll"]}
    assert shown == pytest.approx({each["protocol"]["loops"]: each["nll"] for each in results})
    assert sorted(shown) == [1, 4]
    assert float(tables["verdict"][0]["val NLL"]) == pytest.approx(expected["val_nll"], rel=1e-4)


@pytest.mark.parametrize("stored", ["v1"], indirect=True)
def test_a_run_of_a_recipe_that_was_corrected_since_resumes_by_its_old_command(stored, capsys):
    folder, expected = stored
    run = RunFolder(folder / "run")
    settings = flatten(read_toml(run.recipe_file))
    own = {
        key: settings[key] for key in settings if key.partition(".")[0] not in ("objective", "data")
    }
    own |= {key: settings[key] for key in ("objective.warm", "data.score_frame")}
    flags = [f"--set={pair}" for pair in assignments(own)]
    command = [
        "train",
        "--recipe",
        "loopcdlm",
        *flags,
        "--data",
        folder / "data",
        "--out",
        run.path,
    ]
    assert "different run" in error_of(capsys, *command, "--set", "objective.kappa=0.5")
    assert status_of(*command) == 0
    assert "goes on under its stored settings" in capsys.readouterr().err
    assert run.summary()["val_nll"] == pytest.approx(expected["val_nll"], rel=1e-4)
