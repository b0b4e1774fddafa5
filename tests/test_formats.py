"""Files in every released format open whole. Never regenerate a fixture: add the next version's."""

import json
import shlex
import shutil

import pytest
import torch

import data_pipeline
import pretrain
from pretrain.cli.main import main
from pretrain.formats.record import read_record
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.network.inputs import Inputs
from pretrain.report.runs import find_runs
from tests.pretrain.report.pages import report
from tests.support import ROOT, error_of, small_flags, stored_ids


@pytest.fixture(params=sorted(path.name for path in ROOT.glob("tests/fixtures/v*")))
def stored(request, tmp_path):
    """A copy of one version's files, and what that version computed from them."""
    folder = shutil.copytree(ROOT / "tests/fixtures" / request.param, tmp_path / "it's $old")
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
    hidden = model.network(Inputs(torch.tensor([sample.ids])), loops=2)
    assert hidden[0, 3].tolist() == pytest.approx(expected["hidden"], abs=1e-4)


def test_a_stopped_run_resumes_by_the_command_that_a_refusal_names(stored, capsys):
    folder, expected = stored
    run = RunFolder(folder / "run")
    assert (run.summary()["status"], run.summary()["steps"]) == ("stopped", 4)
    flags = ["--recipe", "loopcdlm", *small_flags(folder / "data"), "--out", run.path]
    program, *command = shlex.split(error_of(capsys, "train", *flags).splitlines()[-1])
    assert (program, command[:3]) == ("pretrain", ["train", "--recipe", str(run.recipe_file)])
    assert main(command) == 0
    assert [line["loss"] for line in run.metrics()] == pytest.approx(expected["losses"], rel=1e-4)
    assert run.summary()["val_nll"] == pytest.approx(expected["val_nll"], rel=1e-4)
    assert run.summary()["flops"] == expected["flops"]


def test_every_format_is_read_with_todays_keys(stored):
    folder, expected = stored
    (checkpoint,) = committed(folder / "run/checkpoints")
    record = read_record(checkpoint)
    assert record == read_record(folder / "run")
    assert (record.data_fingerprint, record.planned_steps) == ("b060f5f87b9bda02", 8)
    (run,) = find_runs([folder / "evaluated"]).runs
    assert (run.record.parent, run.summary.validation_fingerprint) == (None, "b060f5f87b9bda02")
    spent = [(each.figures["step"], each.figures["training_flops"]) for each in run.evaluations]
    assert spent == [(8, expected["flops"])] * 2


def test_a_report_shows_the_stored_evaluations(stored, tmp_path):
    folder, expected = stored
    results = RunFolder(folder / "evaluated").results()
    tables, _ = report(tmp_path / "page", folder / "evaluated", "--samples", 0)
    shown = {int(row["loops"]): float(row["nll"]) for row in tables["nll"]}
    assert shown == pytest.approx({each["protocol"]["loops"]: each["nll"] for each in results})
    assert sorted(shown) == [1, 4]
    ranked = expected.get("ranked_nll", expected["val_nll"])
    assert float(tables["verdict"][0]["val NLL"]) == pytest.approx(ranked, rel=1e-4)


def test_a_zero_shot_corpus_of_the_first_release_with_other_text_is_refused(tmp_path, capsys):
    released = ROOT / "tests/fixtures/v1"
    shutil.copytree(released / "data", tmp_path / "pubmed")
    flags = ["--suite", tmp_path, "--corpora", "pubmed", "--tokenizer", released / "data"]
    assert "version 0.1.0 prepared" in error_of(capsys, "prefetch", "zero-shot", *flags)
