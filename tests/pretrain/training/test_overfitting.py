"""Runs on little data: their best weights, what is said of them, and how they are ranked."""

import json
import logging
import shutil
from itertools import pairwise

import numpy as np
import pytest

import data_pipeline
import pretrain
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.checkpoint import Ledger, PastValidation
from pretrain.formats.model_folder import best_so_far
from pretrain.formats.run_folder import RunFolder
from pretrain.report.runs import read_run
from tests.pretrain.training.scenarios import run_scenarios, scenario
from tests.support import (
    error_of,
    file_contents,
    output_of,
    small_flags,
    small_plan,
    status_of,
    write_jsonl,
)

pytestmark = pytest.mark.slow

SCARCE = {
    "preset": "tuned",
    "model.width": 32,
    "data.unique_tokens": 450,
    "budget.steps": 80,
    "validation.rows": 128,
    "checkpoint.branch_points": [0.5],
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 2,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, packed):
    folder = tmp_path_factory.mktemp("scarce")
    branch = {"continue_from": str(folder / "whole/checkpoints/step-00000040"), "budget.steps": 44}
    run_scenarios(
        [
            scenario(folder / "whole", "ar", packed, SCARCE),
            *(scenario(folder / "resumed", "ar", packed, SCARCE, stop_after=n) for n in (7, None)),
            scenario(folder / "branch", "ar", packed, SCARCE | branch),
            scenario(folder / "fresh", "ar", packed, {"preset": "tuned"}),
        ]
    )
    return folder


def test_the_best_weights_are_those_of_the_lowest_validation(runs, capsys):
    run = RunFolder(runs / "whole")
    nlls = {line["step"]: line["val_nll"] for line in run.metrics() if "val_nll" in line}
    assert min(nlls) <= 3
    assert all(later <= 2 * earlier for earlier, later in pairwise(nlls))
    best = best_so_far(run)
    assert (best.val_nll, best.step) == min((nll, step) for step, nll in nlls.items())
    assert best.val_nll + 1 < nlls[80]
    result = output_of(capsys, "eval", run.path, "nll", "--count", 128, "--json")
    assert result["nll"] == pytest.approx(best.val_nll, abs=1e-4)
    assert run.results()[0]["step"] == best.step


def test_a_resumed_run_and_a_branch_have_the_same_best(runs):
    whole = RunFolder(runs / "whole")
    for name in ("resumed", "branch"):
        assert file_contents(runs / name / "best", "*.safetensors") == file_contents(
            whole.best, "*.safetensors"
        )
        assert RunFolder(runs / name).summary()["overfit"]


def test_commands_take_the_best_only_after_overfitting_and_say_so(runs, caplog, tmp_path):
    with caplog.at_level(logging.INFO):
        assert pretrain.load(runs / "fresh", "cpu").folder.name == "model"
        assert not caplog.text
        assert pretrain.load(runs / "whole", "cpu").folder.name == "best"
    assert "has overfit, so these are its best weights" in caplog.text
    assert pretrain.load(runs / "whole/model", "cpu").config.best is None
    assert pretrain.load(runs / "fresh/best", "cpu").config.best.step == 4
    assert status_of("export", runs / "whole", "--out", tmp_path / "export") == 0
    step = best_so_far(RunFolder(runs / "whole")).step
    assert f"| Steps | {step} of 80 |" in (tmp_path / "export/README.md").read_text()


def test_status_and_the_report_name_it(runs, capsys, tmp_path):
    (status,) = output_of(capsys, "status", runs / "whole", "--json")
    (problem,) = status["problems"]
    assert not status["healthy"]
    assert "has overfit" in problem
    assert "model.dropout" in problem
    paths = [runs / "whole", runs / "branch", "--out", tmp_path, "--samples", 0]
    assert status_of("report", *paths) == 0
    text = capsys.readouterr().out
    assert "counts with its best" in text
    assert (tmp_path / "plots/scarce-data.png").exists()


def test_each_half_of_the_text_is_scored_at_the_best_of_the_other(runs, tmp_path):
    run = RunFolder(shutil.copytree(runs / "whole", tmp_path / "run"))
    summary = run.summary() | {"val_block_tokens": [10, 10], "val_block_nlls": [90.0, 90.0]}
    past = summary["past_validations"][0]
    summary["past_validations"] = [
        past | {"epochs": epochs, "block_nlls_by_loops": {"1": nlls}}
        for epochs, nlls in ((1.0, [30.0, 42.0]), (2.0, [44.0, 31.0]), (4.0, [90.0, 90.0]))
    ]
    run.summary_file.write_text(json.dumps(summary))
    assert read_run(run, {}).ranked[::3] == ((44 + 42) / 20, 1.0)

    del summary["overfit"], summary["past_validations"]
    run.summary_file.write_text(json.dumps(summary))
    as_released = read_run(run, {})
    assert (as_released.ranked.nll, as_released.block_scores) == (best_so_far(run).val_nll, {})


def test_a_kill_in_the_middle_of_a_save_loses_no_best(runs, packed, tmp_path):
    run = RunFolder(shutil.copytree(runs / "whole", tmp_path / "run"))
    shutil.rmtree(run.model)
    (run.path / ".best.partial").mkdir()
    (run.best / "config.json").rename(run.path / ".best.partial/config.json")
    run_scenarios([scenario(run.path, "ar", packed, SCARCE)])
    assert file_contents(run.best) == file_contents(runs / "whole/best")


@pytest.mark.parametrize(
    ("last", "has_overfit"), [((4.5, 1.0), True), ((4.01, 1.0), False), ((6.0, 5.9), False)]
)
def test_a_rise_is_overfitting_only_while_the_training_rows_get_easier(last, has_overfit):
    past = [
        PastValidation(step=1, epochs=1, val_nll=val, train_nll=train, block_nlls_by_loops={})
        for val, train in [(5.0, 5.0), (4.0, 3.0), last]
    ]
    assert Ledger(past_validations=past).has_overfit == has_overfit


@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_unique_tokens_are_nested_samples_that_no_seed_changes(layout, request):
    def places(tokens, seed):
        folder = request.getfixturevalue(layout)
        corpus = Corpus([folder], [], 16, False, overlong="skip", unique_tokens=tokens)
        rows = Rows(corpus, "train", seed)
        epoch = set(rows.places(np.arange(len(rows)))[:, 1])
        assert len(epoch) == len(rows)
        assert epoch == set(rows.places(np.arange(5 * len(rows)))[:, 1])
        return epoch

    assert places(700, seed=0) == places(700, seed=1) < places(2800, seed=0) < places(None, seed=0)
    assert layout != "packed" or len(places(700, seed=0)) == 700 // 14


def test_plan_and_doctor_count_copies_and_share_one_rule(
    tmp_path, tokenizer, prose, packed, capsys
):
    texts = [prose[start : start + 300] for start in range(0, 6000, 300)]
    for name, times in (("once", 1), ("thrice", 3)):
        source = write_jsonl(tmp_path / f"{name}.jsonl", texts * times)
        data_pipeline.prepare([source], tmp_path / name, tokenizer, val_fraction=0.2)
    once, thrice = (small_plan("ar", tmp_path / name)[0].epochs for name in ("once", "thrice"))
    assert once == pytest.approx(thrice, rel=0.01)

    def flags(recipe, epochs):
        settings = {"data.unique_tokens": 1400, "budget.epochs": epochs}
        return ["--recipe", recipe, *small_flags(packed, settings), "--out", tmp_path / "run"]

    for recipe, is_warned in (("ar", True), ("mdlm", False)):
        assert status_of("plan", *flags(recipe, 8)[:-2]) == 0
        assert ("by heart" in capsys.readouterr().err) == is_warned
    assert [status_of("doctor", *flags(recipe, 500)) for recipe in ("ar", "mdlm")] == [2, 0]
    capsys.readouterr()
    assert "has only" in error_of(
        capsys, "plan", *small_flags(packed, {"data.unique_tokens": 10**9})
    )


def test_tuned_regularises_all_methods_alike_once_data_is_scarce(packed, tmp_path):
    def chosen(recipe, flops, settings=None):
        scarce = {"preset": "tuned", "data.unique_tokens": 450, "budget.flops": flops}
        plan, _ = small_plan(recipe, packed, scarce | (settings or {}))
        return plan.network.dropout, plan.recipe.optimizer.weight_decay

    an_epoch = 450 * 3 * small_plan("mdlm", packed, {"preset": "tuned"})[0].accountant.forward(1)
    recipes = ("ar", "mdlm", "loopmdm")
    assert [chosen(name, 23 * an_epoch) for name in recipes] == [(0, 0)] * 3
    assert [chosen(name, 25 * an_epoch) for name in recipes] == [(0.2, 1), (0.2, 0.3), (0.2, 0.3)]
    assert chosen("ar", 25 * an_epoch, {"model.dropout": 0.0}) == (0, 1)
    assert chosen("ar", 25 * an_epoch, {"preset": "paper"}) == (0, 0)
    settings = {"preset": "tuned", "data.unique_tokens": 112, "budget.epochs": 25}
    for stop_after in (2, None):
        run_scenarios([scenario(tmp_path / "run", "ar", packed, settings, stop_after=stop_after)])
    assert pretrain.load(tmp_path / "run", "cpu").config.network.dropout == 0.2


def test_a_last_phase_may_have_longer_rows(runs, packed, tmp_path, capsys):
    parent = RunFolder(runs / "fresh")

    def command(length, out):
        settings = [f"continue_from={parent.path}", f"model.length={length}", "model.rope_base=1e5"]
        sets = [part for each in (*settings, "budget.steps=6") for part in ("--set", each)]
        return ["train", *sets, "--out", tmp_path / out]

    assert "model.length was 16" in error_of(capsys, *command(8, "shorter"))
    assert status_of(*command(64, "longer")) == 0
    before, after = parent.summary(), RunFolder(tmp_path / "longer").summary()
    assert after["tokens"] == before["tokens"] + 2 * 8 * 64
    assert after["epochs"] / before["epochs"] == pytest.approx(1 + 2 * 62 / (4 * 14), rel=0.05)
    network = pretrain.load(tmp_path / "longer", "cpu").config.network
    assert (network.length, network.rope_base) == (64, 1e5)
    assert status_of(*command(64, "longer")) == 0
