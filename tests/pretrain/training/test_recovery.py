"""Runs that meet too little memory, a full disk, a truncated shard, or their own divergence."""

import errno
import math
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from pretrain.device import is_out_of_memory
from pretrain.formats.checkpoint import LossTrend, read_index, write_index
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.plan import Plan
from pretrain.training import autotune, divergence
from pretrain.training.divergence import followed, has_stayed_far_above
from pretrain.training.step.learner import Learner
from tests.pretrain.training.scenarios import assert_same_training
from tests.ranks import exit_codes, start_ranks
from tests.support import error_of, small_flags, small_plan, status_of, wait_until

CUBLAS = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"


def train(data, out, settings, recipe="mdlm"):
    return ["train", "--recipe", recipe, *small_flags(data, settings), "--out", out]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (CUBLAS, True),
        ("ncclUnhandledCudaError: Call failed.\nLast error:\nCuda failure 2 'out of memory'", True),
        ("ncclUnhandledCudaError\nLast error:\nFailed to CUDA calloc 10485760 bytes", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_the_libraries_own_words_for_lack_of_memory_are_known(text, expected):
    assert is_out_of_memory(RuntimeError(text)) == expected


@pytest.fixture
def passes(monkeypatch, no_gradient_check):
    """The rows and the loops of each training pass. Those that `is_too_large` run out of memory."""

    def watch(is_too_large):
        seen = []
        forward = LoopedTransformer.forward

        def watched(network, x, **options):
            if torch.is_grad_enabled():
                seen.append((len(x.ids), options["loops"]))
                if is_too_large(*seen[-1]):
                    raise RuntimeError(CUBLAS)
            return forward(network, x, **options)

        monkeypatch.setattr(LoopedTransformer, "forward", watched)
        return seen

    return watch


@pytest.mark.slow
def test_shallow_steps_take_more_rows_and_learn_the_same(tmp_path, packed, passes, monkeypatch):
    def fits(layout, loops):
        return layout.split.micro * loops <= 8

    monkeypatch.setattr(autotune, "fits_by_estimate", lambda *_: fits)
    seen = passes(lambda rows, loops: False)
    settings = {"budget.steps": 12, "validation.count": 1}
    assert status_of(*train(packed, tmp_path / "by loops", settings, "loopmdm")) == 0
    assert set(seen) == {(8, 1), (4, 2), (2, 3), (2, 4)}
    settings["batch.micro"] = 8
    assert status_of(*train(packed, tmp_path / "at once", settings, "loopmdm")) == 0
    losses = [
        [line["loss"] for line in RunFolder(tmp_path / name).metrics()]
        for name in ("by loops", "at once")
    ]
    np.testing.assert_allclose(*losses, rtol=1e-4)


@pytest.mark.slow
def test_a_run_that_runs_out_of_memory_resumes_with_a_smaller_micro_batch(
    tmp_path, packed, passes, capsys
):
    seen = passes(lambda rows, loops: len(seen) > 3 and rows > 2)
    command = train(packed, tmp_path, {"budget.steps": 6, "checkpoint.every_steps": 2})
    assert "batch.micro" in error_of(capsys, *command)
    assert status_of("should-requeue", "--status", 137, *command[1:]) == 1
    assert status_of(*command, "--set", "batch.micro=2") == 0
    assert [line["step"] for line in RunFolder(tmp_path).metrics()] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_a_run_that_was_stopped_in_fp16_resumes_in_float32(tmp_path, packed):
    command = train(packed, tmp_path, {"budget.steps": 4, "checkpoint.every_steps": 2})
    assert status_of(*command) == 0
    run = RunFolder(tmp_path)
    last, earlier = committed(run.checkpoints)
    shutil.rmtree(last)
    shutil.rmtree(run.model)
    index = read_index(earlier)
    index.choices.conditions["precision"] = "float16"
    # fp16 skipped more steps than are allowed now, while its loss scale came down.
    index.ledger.skipped_in_a_row = 20
    write_index(earlier, index)
    assert status_of(*command) == 0
    assert (run.summary()["precision"], run.summary()["steps"]) == ("float32", 4)


@pytest.mark.slow
def test_a_shard_that_is_truncated_under_two_ranks_gives_a_save_and_status_2(tmp_path, packed):
    data = shutil.copytree(packed, tmp_path / "data")
    run = RunFolder(tmp_path / "run")
    command = train(data, run.path, {"budget.steps": 100_000})
    ranks = start_ranks(2, "-m", "pretrain", *command, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(run.metrics()) > 20)
    shard = sorted(data.glob("train/*"))[1]
    os.truncate(shard, 100)
    assert ranks[0].wait(60) == 2
    ranks[1].kill()
    assert f"{shard} is truncated" in ranks[0].stderr.read()
    assert read_index(committed(run.checkpoints)[0]).ledger.step == run.metrics()[-1]["step"]
    exit_codes(ranks)


@pytest.fixture
def before_step(monkeypatch):
    def install(action):
        learn = Learner.learn

        def watched(learner, examples, step, **options):
            action(step.number)
            return learn(learner, examples, step, **options)

        monkeypatch.setattr(Learner, "learn", watched)

    return install


@pytest.mark.slow
def test_a_run_outlasts_a_full_disk_and_names_the_file_if_it_cannot(
    tmp_path, packed, before_step, monkeypatch, capsys
):
    settings = {"budget.steps": 6}
    assert status_of(*train(packed, tmp_path / "whole", settings)) == 0
    real_open = Path.open
    steps = []

    def opening(path, mode="r", *arguments, **options):
        if path.name == "metrics.jsonl" and mode in ("a", "r+b") and steps[-1] in full_at:
            with real_open(path, "a") as file:
                file.write('{"step": ')
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, mode, *arguments, **options)

    before_step(steps.append)
    monkeypatch.setattr(Path, "open", opening)
    full_at = (2, 3)
    assert status_of(*train(packed, tmp_path / "passing", settings)) == 0
    assert_same_training(RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "passing"))
    full_at = range(2, 7)
    assert status_of(*train(packed, tmp_path / "lasting", settings)) == 1
    last_line = capsys.readouterr().err.splitlines()[-1]
    assert "No space left" in last_line
    assert str(tmp_path / "lasting/metrics.jsonl") in last_line


@pytest.mark.slow
def test_a_diverged_run_stops_keeps_a_healthy_checkpoint_and_says_how_to_go_on(
    tmp_path, packed, monkeypatch, capsys
):
    run = RunFolder(tmp_path / "it's a run")
    settings = {"budget.steps": 60, "checkpoint.every_steps": 2, "checkpoint.keep": 1}
    settings["model.block"] = "swiglu"
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "learning_rate", lambda _, progress: 3 if progress > 0.4 else 0.01)
        message = error_of(capsys, *train(packed, run.path, settings))
        assert "has diverged" in error_of(capsys, *train(packed, run.path, settings))
    assert run.summary()["status"] == "failed"
    assert 35 <= run.metrics()[-1]["step"] <= 40
    newest, healthy = committed(run.checkpoints)
    assert (newest.name > "step-00000032", healthy.name) == (True, "step-00000026")

    command = shlex.split(message.splitlines()[-1])
    assert f"continue_from={healthy}" in command
    assert status_of(*command[1:]) == 0
    again = RunFolder(tmp_path / "it's a run-again").summary()
    assert (again["steps"], again["parent"]["step"]) == (60, 26)
    by_name = ["train", "--set", f"continue_from={run.path}", "--set", "budget.steps=27"]
    assert status_of(*by_name, "--out", tmp_path / "by name") == 0


@pytest.mark.slow
def test_a_loss_that_rises_only_on_the_training_rows_does_not_stop_the_run(
    tmp_path, packed, monkeypatch, capsys
):
    real = divergence.followed

    def risen(trend, loss, plan):
        return real(trend, loss + 30 * (trend.steps >= 25), plan)

    monkeypatch.setattr(divergence, "followed", risen)
    assert status_of(*train(packed, tmp_path, {"budget.steps": 50})) == 0
    assert "no worse on held-out rows" in capsys.readouterr().err


def test_the_steps_of_a_mixture_at_a_batch_of_one_seldom_need_the_held_out_rows(packed):
    """Rows of repetitive text cost nearly nothing, and a stretch of them lowers the average."""
    plan = small_plan("ar", packed, {"budget.steps": 500})[0]
    is_prose = [np.random.default_rng(seed).random(500) < 0.5 for seed in range(20)]
    runs = np.where(is_prose, 5.0, 0.05).tolist()
    assert sum(stops(losses, plan) for losses in runs) <= 2
    assert all(stops([*losses, *[9.0] * 40], plan) for losses in runs)


@pytest.mark.parametrize(("nll", "expected"), [(5.6, False), (6.2, True), (math.nan, True)])
def test_held_out_rows_that_have_improved_confirm_no_divergence(nll, expected):
    trend = LossTrend(lowest=0.5, held_out_nll=6.0)
    assert divergence.is_confirmed(trend, nll=nll, unigram_nll=6.1) == expected


def stops(losses, plan):
    trend = LossTrend()
    return any(has_stayed_far_above(trend := followed(trend, loss, plan), plan) for loss in losses)


def test_only_a_loss_that_stays_far_up_is_a_divergence(packed):
    plan = small_plan("mdlm", packed, {"budget.steps": 5000})[0]
    random = np.random.default_rng(0)
    learning = (3 + 5 * np.exp(-np.arange(2000) / 200)) * random.lognormal(0, 0.3, 2000)
    assert not stops(learning, plan)
    assert not stops([*learning, *[9] * 80, *learning[-500:], *[9] * 80], plan)
    assert stops([*learning, *[7.5] * 110], plan)
    assert stops([*learning, *[50, 50, 50, 3] * 60], plan)
    assert stops([4.6, 4.5, *[2300] * 110], plan)
    # A solved task's loss may grow a hundredfold, and a distillation's with each of its rounds.
    assert not stops([*[0.01] * 100, *[1.0] * 200], plan)
    scheduled = small_plan("mcdlm-ppl", packed, {"budget.steps": 5000})[0]
    assert not stops([*[0.01] * 100, *[6.0] * 200], scheduled)
    assert stops([*[0.01] * 100, *[9.0] * 200], scheduled)
