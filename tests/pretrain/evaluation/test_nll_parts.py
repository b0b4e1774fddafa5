"""The parts of a row's NLL: a padded row's length, filler, and repeated phrases."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

import pretrain
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.results import read_log
from pretrain.formats.run_folder import RunFolder
from pretrain.network.inputs import Inputs
from tests.pretrain.report.pages import report
from tests.support import output_of

pytestmark = pytest.mark.slow

ROWS = 32


def held_out(folder):
    return Rows(Corpus([folder], [], 16, False), "validation", seed=0).read(np.arange(ROWS))


def nll_of(capsys, run):
    return output_of(capsys, "eval", run, "nll", "--count", ROWS, "--draws", 2, "--json")


def test_a_diffusion_model_pays_for_the_lengths_of_padded_rows(trained, padded, tmp_path, capsys):
    run = RunFolder(shutil.copytree(trained("loopmdm", padded), tmp_path / "run"))
    known = pretrain.load(run.path).config.row_lengths
    lengths = held_out(padded).attended.sum(1).tolist()
    cost = -sum(math.log(known.count(n) / len(known)) for n in lengths) / (sum(lengths) - ROWS)
    result, summary = nll_of(capsys, run.path), run.summary()
    assert result["nll"] - result["nll_given_length"] == pytest.approx(cost, rel=0.01)
    assert summary["val_nll"] - summary["val_nll_given_length"] == pytest.approx(cost, rel=0.01)
    assert result["perplexity"] == pytest.approx(math.exp(result["nll"]))
    assert "nll_given_length" not in nll_of(capsys, trained("ar", padded))

    both = [run.path, trained("ar", padded), "--samples", 0]
    rows = {row["method"]: row for row in report(tmp_path / "page", *both)[0]["verdict"]}
    given = summary["val_nll_given_length"]
    assert (len(rows), float(rows["loopmdm"]["given the length"])) == (2, given)

    # An earlier release logged the NLL without that cost, which a resumed run's curve gets back.
    old_line = {"flops": 1, "val_nll_by_loops": {"4": given}}
    run.metrics_file.write_text(json.dumps(old_line))
    assert read_log(run).validations[0].nll_by_loops["4"] == pytest.approx(summary["val_nll"])
    # A run that it finished is ranked apart, and one that it stopped has no curve.
    released = {key: summary[key] for key in summary if "length_nll" not in key}
    released |= {"val_nll": given, "val_nll_is_given_length": True}
    run.summary_file.write_text(json.dumps(released))
    tables, _ = report(tmp_path / "page", *both)
    assert (len(tables["verdict"]), tables["warnings"][0]["warning"]) == (1, "An incomplete NLL")
    run.summary_file.write_text(json.dumps(released | {"status": "stopped"}))
    assert read_log(run).validations == []


def test_tokens_that_repeat_a_phrase_are_given_apart(trained, packed, capsys):
    run = trained("ar")
    batch = Rows(Corpus([packed], [], 16, False), "validation", seed=0).read(np.arange(ROWS))
    network, x0 = pretrain.load(run, "cpu").network, torch.from_numpy(batch.x0)
    log_p = network.output.logits(network(Inputs(x0), loops=1)).log_softmax(2)
    losses = {True: [], False: []}
    for row, end in np.argwhere(batch.text):
        ids = batch.x0[row].tolist()
        repeats = any(ids[at : at + 3] == ids[end - 2 : end + 1] for at in range(end - 2))
        losses[repeats].append(-log_p[row, end - 1, ids[end]].item())
    result = nll_of(capsys, run)
    assert [result["repeat_nll"], result["non_repeat_nll"]] == pytest.approx(
        [np.mean(losses[True]), np.mean(losses[False])], rel=1e-4
    )
    assert result["repeat_share"] == len(losses[True]) / batch.text.sum()


def test_the_answers_nll_is_given_apart_from_the_fillers(trained, prompted, capsys):
    run, batch = trained("ar", prompted), held_out(prompted)
    network, x0 = pretrain.load(run, "cpu").network, torch.from_numpy(batch.x0)
    log_p = network.output.logits(network(Inputs(x0), loops=1)).log_softmax(2)
    losses = -log_p[:, :-1].gather(2, x0[:, 1:, None])[..., 0].numpy()
    follows_eos = batch.x0[:, :-1] == batch.tokenizer.eos
    answers = losses[batch.corruptible[:, 1:] & ~follows_eos].mean()
    result = nll_of(capsys, run)
    assert [result[key] for key in ("answer_nll", "filler_nll", "perplexity")] == pytest.approx(
        [answers, losses[follows_eos].mean(), math.exp(answers)], rel=1e-4
    )
    assert RunFolder(run).summary()["val_answer_nll"] == pytest.approx(answers, rel=1e-4)
    diffusion = nll_of(capsys, trained("mdlm", prompted))
    assert diffusion["filler_nll"] < diffusion["nll"] < diffusion["answer_nll"]


def test_an_earlier_releases_perplexity_with_filler_gets_a_table_of_its_own(
    trained, prompted, tmp_path, capsys
):
    run = RunFolder(shutil.copytree(trained("ar", prompted), tmp_path / "run"))
    nll_of(capsys, run.path)
    (file,) = run.result_files()
    result = json.loads(file.read_text())
    del result["details"]["row_blocks"]
    file.write_text(json.dumps(result))
    _, page = report(tmp_path / "page", run.path, "--samples", 0)
    assert any("perplexity_includes_filler = True" in text for text in page.texts)


def test_the_few_step_perplexity_of_answers_leaves_the_filler_out(trained, prompted, capsys):
    """Drawing from the left is what the NLL scores, so the two tasks must agree."""
    run = trained("ar", prompted)
    few_step = output_of(capsys, "eval", run, "few-step", "--count", ROWS, "--json")
    assert few_step["perplexity"] == pytest.approx(nll_of(capsys, run)["perplexity"], rel=1e-4)
    run = trained("mdlm", prompted)
    few_step = output_of(capsys, "eval", run, "few-step", "--count", ROWS, "--steps", 16, "--json")
    assert few_step["answer_nll"] == pytest.approx(nll_of(capsys, run)["answer_nll"], rel=0.2)
    assert few_step["perplexity"] == pytest.approx(math.exp(few_step["answer_nll"]))
