"""`pretrain eval` on short real runs."""

import json
import math
import shutil
import sys

import numpy as np
import pytest
import torch

import data_pipeline
import pretrain
from data_pipeline.manifest import read_manifest
from data_pipeline.presets import ZERO_SHOT, preset_keywords
from data_pipeline.toys.sudoku import prepare_sudoku
from pretrain.data.batches import Corpus, Rows
from pretrain.data.layouts import FREE
from pretrain.draws import Draws
from pretrain.formats.run_folder import RunFolder
from pretrain.model import Model
from pretrain.network.inputs import Inputs
from tests import oracle
from tests.support import (
    error_of,
    from_hub,
    output_of,
    status_of,
    stored_ids,
    write_harness_tasks,
    write_jsonl,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def judge():
    from_hub("distilgpt2", "config.json")
    return ["--judge", "distilgpt2"]


@pytest.mark.parametrize("recipe", ["loopmdm", "udlm", "ar"])
def test_nll_agrees_with_training_and_ignores_the_batch_size(trained, recipe, packed, capsys):
    command = ["eval", trained(recipe), "nll", "--count", 32, "--json"]
    result, summary = output_of(capsys, *command), RunFolder(trained(recipe)).summary()
    assert output_of(capsys, *command, "--batch", 5)["nll"] == pytest.approx(
        result["nll"], rel=1e-6
    )
    assert result["nll"] == pytest.approx(summary["val_nll"], rel=1e-6 if recipe == "ar" else 0.15)
    assert (result["bound"], result["perplexity"]) == (
        recipe != "ar",
        pytest.approx(math.exp(result["nll"])),
    )
    split = read_manifest(packed).splits["validation"]
    assert result["bits_per_byte"] == pytest.approx(
        result["nll"] / math.log(2) * split.tokens / split.text_bytes
    )
    assert result["protocol"] in [kept["protocol"] for kept in RunFolder(trained(recipe)).results()]


def test_adaptive_loops_and_attention_are_measured_on_padded_rows(trained, padded, capsys):
    flags = ["--count", 9, "--loops", 1, 6, "--adaptive", 0.25, "--json"]
    command = ["eval", trained("loopmdm", padded), "nll", "loops", *flags]
    together, alone = output_of(capsys, *command), output_of(capsys, *command, "--batch", 1)
    for task, part, key in [
        ("nll", "results", "nll"),
        ("nll", "results", "mean_loops"),
        ("loops", "by_loop", "attention"),
    ]:
        np.testing.assert_allclose(
            *([row[key] for row in each[task][part]] for each in (alone, together)), 1e-5
        )
    assert 1 < alone["nll"]["mean_loops"] < 6
    assert all(0 < row["attention"] < 1 for row in alone["loops"]["by_loop"])


def test_the_zero_shot_suite_goes_on_past_a_corpus_that_fails(
    trained, tmp_path, tokenizer, prose, capsys
):
    source = write_jsonl(
        tmp_path / "in.jsonl", [dict.fromkeys(["text", "sentence", "article"], prose[300:0:-1])]
    )
    for name in ZERO_SHOT:
        data_pipeline.prepare(
            **preset_keywords(
                name, {"inputs": [source], "out": tmp_path / name, "tokenizer": tokenizer}
            )
        )
    next(tmp_path.glob("ptb/validation/*")).unlink()
    run = trained("ar")
    capsys.readouterr()
    assert status_of("eval", run, "zero-shot", "--suite", tmp_path, "--json") == 2
    printed = capsys.readouterr()
    assert [result["data"] for result in json.loads(printed.out)["results"]] == ZERO_SHOT[1:]
    assert "zero-shot ptb" in printed.err
    assert len(ZERO_SHOT) == 7


def test_generation_covers_its_grid_and_flags_collapse(trained, judge, capsys):
    flags = ["--steps", 1, 4, "--loops", 1, 4, "--temperatures", 0.05, 1, "--count", 3, "--json"]
    results = output_of(capsys, "eval", trained("loopmdm"), "generation", *judge, *flags)["results"]
    cells = {
        tuple(r["protocol"][key] for key in ("steps", "loops", "temperature")): r for r in results
    }
    assert len(cells) == 8
    assert (cells[1, 1, 0.05]["collapsed"], cells[1, 1, 1]["collapsed"]) == (True, False)
    assert (cells[1, 4, 1]["network_calls"], cells[1, 4, 1]["layer_executions"]) == (1, 6)
    assert cells[1, 1, 1]["flops"] < cells[1, 4, 1]["flops"] < cells[4, 4, 1]["flops"]
    assert (
        cells[4, 4, 1]["protocol"].items()
        >= {"judge": "distilgpt2", "precision": "float64"}.items()
    )


def test_perfect_reconstruction_scores_perfectly(trained, judge, packed, monkeypatch, capsys):
    flags = [*judge, "--steps", 2, "--count", 6, "--json"]
    command = ["eval", trained("udlm"), "reconstruction", *flags]
    (real,) = output_of(capsys, *command)["results"]
    complete, truth = Model.complete, Rows(Corpus([packed], [], 16, False), "validation", 0)

    def cheat(self, rows, indices, sampling, seed):
        assert 0.3 < (rows == FREE).mean() < 0.6
        return complete(self, truth.read(np.array(indices)).x0, indices, sampling, seed)

    monkeypatch.setattr(Model, "complete", cheat)
    (perfect,) = output_of(capsys, *command)["results"]
    assert (perfect["bleu2"], perfect["mauve"]) == pytest.approx((100, 1))
    assert 20 < real["bleu2"] < 80
    assert real["perplexity"] > perfect["perplexity"]


@pytest.mark.parametrize("recipe", ["loopmdm", "udlm", "ar"])
def test_downstream_runs_through_the_real_harness(trained, tmp_path, capsys, recipe):
    flags = [*write_harness_tasks(tmp_path, questions=4), "--draws", 32, "--json"]
    choice, rolling, written = output_of(capsys, "eval", trained(recipe), "downstream", *flags)[
        "results"
    ]
    assert (choice["acc"], choice["protocol"]["examples"], written["exact_match"]) == (1, 4, 0)
    assert "acc_norm_stderr" in choice
    assert rolling["bits_per_byte"] > 1


def test_the_harness_bootstraps_without_workers_that_a_signal_could_end(
    trained, tmp_path, capsys, monkeypatch
):
    write_harness_tasks(tmp_path, questions=2)
    task = json.loads((tmp_path / "rolling.yaml").read_text())
    task |= {"task": "cloze", "output_type": "loglikelihood"}
    (tmp_path / "cloze.yaml").write_text(json.dumps(task))
    monkeypatch.setattr("multiprocessing.Pool", None)
    flags = ["--harness-tasks", "cloze", "--include-path", tmp_path, "--json"]
    (result,) = output_of(capsys, "eval", trained("ar"), "downstream", *flags)["results"]
    assert result["perplexity_stderr"] > 0


def test_gsm8k_runs_programs_only_when_allowed(trained, tmp_path, monkeypatch, capsys):
    questions = [
        {"question": q, "answer": f"So\n#### {a}"}
        for q, a in [("1+2", 3), ("2+2", 4), ("x" * 500, 3)]
    ]
    run = trained("tinygsm", model__layers=3, model__mlp_width=16, model__length=64)
    command = [
        "eval",
        run,
        "gsm8k",
        "--questions",
        write_jsonl(tmp_path / "q.jsonl", questions),
        "--json",
    ]
    assert "--run-generated-code" in error_of(capsys, *command)
    results = output_of(capsys, *command, "--run-generated-code", "--loops", 1)["results"]
    assert [(r["protocol"]["top_k"], r["accuracy"], r["questions_too_long"]) for r in results] == [
        (2, 0, 1),
        (3, 0, 1),
    ]

    def always_three(self, rows, indices, sampling, seed):
        program = self.vocabulary.encode("def simple_math_problem(): return 3").tolist()
        for row in (rows := rows.copy()):
            row[row == FREE] = (program + [self.config.tokenizer.eos_id] * 64)[
                : (row == FREE).sum()
            ]
        return complete(self, rows, indices, sampling, seed)

    complete = Model.complete
    monkeypatch.setattr(Model, "complete", always_three)
    result = output_of(capsys, *command, "--run-generated-code")["results"][0]
    assert (result["accuracy"], result["programs_that_ran"]) == (pytest.approx(1 / 3), 2)


def test_a_model_that_knows_one_grid_solves_just_the_puzzles_of_that_grid(
    trained, tmp_path, capsys
):
    row, column = np.divmod(np.arange(81), 9)
    known = 1 + (3 * row + row // 3 + column) % 9
    other = 1 + known % 9
    generator = np.random.default_rng(0)
    lines = ["quizzes,solutions"]
    for grid in [known] * 103 + [other]:
        puzzle = np.where(generator.permutation(81) < 30, 0, grid)
        lines.append(",".join("".join(map(str, cells)) for cells in (puzzle, grid)))
    (tmp_path / "puzzles.csv").write_text("\n".join(lines))
    prepare_sudoku(tmp_path / "data", table=tmp_path / "puzzles.csv", val_last=4)
    settings = {"preset": "tuned", "model__width": 48, "loop__max": 2, "optimizer__lr": 0.008}
    run = trained("sudoku", tmp_path / "data", budget__flops=2.4e10, **settings)
    # The other grid's NLL rises, so the run has overfit.
    results = output_of(capsys, "eval", run / "model", "sudoku", "--json")["results"]
    assert [result["protocol"]["loops"] for result in results] == [1, 2]
    assert (results[-1]["solved"], results[-1]["wrong_cells"]) == (3 / 4, 30 / 4)


def test_off_support_is_the_share_of_points_in_no_training_bin(trained, moons, capsys):
    run = trained("moons")
    command = ["eval", run, "moons", "--steps", 3, "--count", 200, "--json"]
    (result,) = output_of(capsys, *command)["results"]
    (stored,) = (r for r in RunFolder(run).results() if r["protocol"] == result["protocol"])
    support = stored_ids(moons, ["train"])
    outside = sum(point not in support for point in stored["details"]["points"])
    assert 0 < outside < 200
    assert result["off_support"] == pytest.approx(outside / 200)


@torch.no_grad()
def test_nll_gain_is_the_dense_difference_between_one_loop_and_all(trained, packed, capsys):
    run = trained("loopmdm")
    result = output_of(capsys, "eval", run, "loops", "--count", 12, "--loops", 3, "--json")
    model = pretrain.load(run, "cpu")
    batch = Rows(Corpus([packed], [], 16, False), "validation", 0).read(np.arange(12))
    u = Draws(0, -1, np.arange(12), 12).per_position("noise", 16)
    assert [row["t"] for row in result["by_time"]] == [0.1, 0.3, 0.5, 0.7, 0.9]
    assert max(abs(row["nll_gain"]) for row in result["by_time"]) > 1e-4
    for row in result["by_time"]:
        mask = batch.corruptible & (u < 0.999 * row["t"])
        inputs = Inputs.of(np.where(mask, batch.tokenizer.mask, batch.x0), None)
        once, looped = (
            oracle.probabilities(model.network, inputs, loops).numpy()[mask, batch.x0[mask]]
            for loops in (1, 3)
        )
        gain = np.log(looped / once).mean()
        assert row["nll_gain"] == pytest.approx(gain, abs=5e-6)


def test_one_failed_task_keeps_the_others_results(trained, tmp_path, capsys):
    run = trained("mdlm")
    capsys.readouterr()
    tasks = ["generation", "loops", "nll"]
    assert status_of("eval", run, *tasks, "--judge", tmp_path, "--count", 4) == 2
    printed = capsys.readouterr()
    assert "cannot load the judge" in printed.err
    assert "needs a looped" in printed.err
    assert "bits per byte" in printed.out


def test_bad_evaluations_are_refused_with_the_remedy(
    trained, tmp_path, sudoku, book, monkeypatch, capsys
):
    run = trained("mdlm")
    data_pipeline.train_tokenizer([book], tmp_path / "other", vocab_size=280)
    data_pipeline.prepare([book], tmp_path / "data", tmp_path / "other")
    assert f"--tokenizer {run / 'model'}" in error_of(
        capsys, "eval", run, "nll", "--data", tmp_path / "data"
    )
    assert "did you mean 'nll'" in error_of(capsys, "eval", run, "nl")
    assert "data-pipeline sudoku" in error_of(capsys, "eval", run, "sudoku")
    assert "needs a diffusion model" in error_of(capsys, "eval", trained("ar"), "reconstruction")
    for module, task, extra in [
        ("mauve", "reconstruction", "mauve"),
        ("lm_eval.tasks", "downstream", "downstream"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        assert f"pip install '.[{extra}]'" in error_of(capsys, "eval", run, task)
    (tmp_path / "summary.json").write_text('{"format_version": 1, "status": "stopped"}')
    assert "is stopped, not finished" in error_of(capsys, "eval", tmp_path, "nll")


@pytest.mark.slow
def test_the_attention_of_loops_is_the_same_a_few_queries_at_a_time(
    trained, padded, tmp_path, monkeypatch, capsys
):
    def attention(name):
        run = shutil.copytree(trained("loopmdm", padded), tmp_path / name)
        shutil.rmtree(run / "eval", ignore_errors=True)
        result = output_of(capsys, "eval", run, "loops", "--count", 4, "--json")
        return [line["attention"] for line in result["by_loop"]]

    whole = attention("whole")
    monkeypatch.setattr("pretrain.evaluation.loops.chunk_length", lambda *_, **__: 3)
    assert attention("in parts") == pytest.approx(whole, rel=1e-5)
    assert min(whole) > 0
