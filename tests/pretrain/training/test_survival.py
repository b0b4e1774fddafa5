"""Signals, kills, damage and divergence."""

import importlib
import json
import os
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import torch

from data_pipeline import locking
from pretrain.cli.main import main
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import TokenPrediction
from pretrain.training.launching.stopping import should_requeue
from tests.pretrain.training.scenarios import run_on_ranks, run_scenarios, scenario
from tests.ranks import exit_codes, start_ranks
from tests.support import ROOT, file_contents, small_flags, wait_until

pytestmark = pytest.mark.slow


def command(data, out, settings, *more):
    return ["train", *small_flags(data, settings), "--out", str(out), *more]


def saved_steps(run):
    return [int(path.name[5:]) for path in committed(run.checkpoints)]


def test_a_signal_to_one_rank_stops_both_and_a_dead_rank_ends_the_job(
    tmp_path, packed, monkeypatch, capsys
):
    run, train = RunFolder(tmp_path), command(packed, tmp_path, {"budget.steps": 100_000})
    ranks = start_ranks(2, "-m", "pretrain", *train)
    wait_until(run.metrics)
    monkeypatch.setattr(locking, "LOCK_WAIT_SECONDS", 0)
    assert main(train) == 2
    assert f"in use by process {ranks[0].pid}" in capsys.readouterr().err
    ranks[1].send_signal(signal.SIGTERM)
    assert exit_codes(ranks, 60) == [75, 75]
    (stopped_at,) = saved_steps(run)
    assert run.summary()["status"] == "stopped"
    assert run.metrics()[-1]["step"] == stopped_at

    ranks = start_ranks(2, "-m", "pretrain", *train, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: run.metrics()[-1]["step"] > stopped_at)
    ranks[1].kill()
    assert exit_codes(ranks, 60)[0] not in (0, 75)
    (error,) = (line for line in ranks[0].stderr if line.startswith(("error", "Traceback")))
    assert "another rank has died" in error
    assert (run.summary()["status"], run.in_use) == ("failed", False)


def test_a_rank_that_hangs_ends_the_job_after_the_timeout(tmp_path, packed):
    settings = {"budget.steps": 100_000, "engine.timeout_minutes": 0.15}
    ranks = start_ranks(2, "-m", "pretrain", *command(packed, tmp_path, settings))
    try:
        wait_until(RunFolder(tmp_path).metrics)
        ranks[1].send_signal(signal.SIGSTOP)
        assert exit_codes(ranks[:1], 120) != [0]
    finally:
        ranks[1].kill()


def test_a_second_ctrl_c_ends_a_rank_that_waits_for_another(tmp_path, packed):
    train = command(packed, tmp_path, {"budget.steps": 100_000})
    ranks = start_ranks(2, "-m", "pretrain", *train, stderr=subprocess.PIPE, text=True)
    try:
        wait_until(RunFolder(tmp_path).metrics)
        ranks[1].send_signal(signal.SIGSTOP)
        ranks[0].send_signal(signal.SIGINT)
        next(line for line in ranks[0].stderr if "a second Ctrl-C" in line)
        time.sleep(0.2)
        ranks[0].send_signal(signal.SIGINT)
        assert exit_codes(ranks[:1], 30) == [130]
    finally:
        for rank in ranks:
            rank.kill()


def test_a_run_that_ends_worse_than_the_unigram_model_says_so(tmp_path, packed, capsys):
    for name, lr, steps in (("diverged", 30, 3), ("sound", 0.02, 150)):
        settings = {"budget.steps": steps, "optimizer.lr": lr}
        assert main(command(packed, tmp_path / name, settings, "--recipe", "ar")) == 0
        assert ("WORSE THAN THE UNIGRAM" in capsys.readouterr().err) == (name == "diverged")


def test_a_signal_during_start_up_is_not_lost_and_none_spoils_the_exit_status(tmp_path, packed):
    (process,) = start_ranks(
        1, "-m", "pretrain", *command(packed, tmp_path, {"budget.steps": 100_000}), afresh=True
    )
    wait_until(lambda: any("libtorch" in m.path for m in psutil.Process(process.pid).memory_maps()))
    process.send_signal(signal.SIGUSR1)
    wait_until(lambda: process.terminate() or process.poll() is not None)
    assert process.returncode == 75
    assert RunFolder(tmp_path).summary()["steps"] == 0


@pytest.fixture
def during_step(monkeypatch, no_gradient_check):
    """Calls `change(number, loss)` on each training loss. With mdlm, the calls count the steps."""

    def install(change):
        real, calls = TokenPrediction.loss, []

        def loss(self, online, target=None):
            result = real(self, online, target)
            if not torch.is_grad_enabled():
                return result
            calls.append(None)
            changed = change(len(calls), result.total)
            return result if changed is None else result._replace(total=changed)

        monkeypatch.setattr(TokenPrediction, "loss", loss)

    return install


@pytest.mark.parametrize("how", ["ctrl-c", "stop file"])
def test_a_stop_saves_the_step_and_the_same_command_resumes(tmp_path, packed, during_step, how):
    run, train = (
        RunFolder(tmp_path),
        command(packed, tmp_path, {"budget.steps": 5}, "--recipe", "mdlm"),
    )
    stop = {"ctrl-c": lambda: os.kill(os.getpid(), signal.SIGINT), "stop file": run.stop_file.touch}
    during_step(lambda number, loss: stop[how]() if number == 3 else None)
    assert main(train) == 75
    assert should_requeue(run, "1", 75) == (how == "ctrl-c")
    assert main([*train, "--set", "batch.micro=2", "--set", "log.every_steps=2"]) == 0
    assert saved_steps(run) == [5, 3]


def test_the_clock_takes_checkpoints_and_old_ones_are_pruned(tmp_path, packed):
    settings = {"budget.steps": 5, "checkpoint.every_minutes": 1e-9, "checkpoint.keep": 3}
    assert main(command(packed, tmp_path, settings)) == 0
    assert sorted(os.listdir(tmp_path / "checkpoints")) == [f"step-0000000{n}" for n in (3, 4, 5)]


def test_a_damaged_checkpoint_falls_back_loudly_and_the_result_is_the_same(
    tmp_path, packed, capsys
):
    train = command(packed, tmp_path, {"budget.steps": 4, "checkpoint.every_steps": 2})
    assert main(train) == 0
    model, newest = file_contents(tmp_path / "model"), tmp_path / "checkpoints/step-00000004"
    part, index = newest / "part-00000.safetensors", newest / "checkpoint.json"
    for damage in (
        lambda: part.write_bytes(part.read_bytes()[:-4] + b"flip"),
        part.unlink,
        lambda: index.write_text(index.read_text().replace('"updates": 4', '"updates": 3')),
        lambda: index.write_text(""),
    ):
        damage()
        shutil.rmtree(tmp_path / "model")
        assert main(train) == 0
        assert "DAMAGED CHECKPOINT" in capsys.readouterr().err
        assert file_contents(tmp_path / "model") == model

    shutil.rmtree(tmp_path / "model")
    index.write_text('{"format_version": 9}')
    assert main(train) == 2
    assert "checkpoint format version 9" in capsys.readouterr().err
    for path in tmp_path.glob("checkpoints/step-*/checkpoint.json"):
        path.unlink()
    assert main(train) == 2
    assert "every checkpoint is damaged" in capsys.readouterr().err
    assert saved_steps(RunFolder(tmp_path)) == [4, 2]


POISONS = {
    "loss": lambda loss: loss + float("inf"),
    "gradient": lambda loss: loss + (loss - loss.detach()).sqrt(),
}


@pytest.mark.parametrize(("poison", "bf16"), [("loss", False), ("gradient", True)])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_non_finite_step_is_charged_and_changes_nothing(
    tmp_path, packed, during_step, poison, stage, bf16
):
    config, run = tmp_path / "ds.json", RunFolder(tmp_path / "run")
    config.write_text(
        json.dumps({"bf16": {"enabled": bf16}, "zero_optimization": {"stage": stage}})
    )
    during_step(lambda number, loss: POISONS[poison](loss) if number == 3 else None)
    settings = {"budget.steps": 4, "checkpoint.every_steps": 1, "checkpoint.keep": 4}
    run_scenarios([scenario(run.path, "mdlm", packed, settings, config)])
    parts = [(path / "part-00000.safetensors").read_bytes() for path in committed(run.checkpoints)]
    assert parts[0] != parts[1] == parts[2] != parts[3]
    assert [line["step"] for line in run.metrics() if line.get("skipped")] == [3]
    summary = run.summary()
    assert (summary["status"], summary["skipped_steps"], summary["flops"]) == (
        "finished",
        1,
        summary["budget_flops"],
    )


def test_several_skipped_steps_in_a_row_stop_the_run(tmp_path, packed, during_step, capsys):
    during_step(lambda number, loss: loss * float("nan") if number > 2 else None)
    settings = {"budget.steps": 50, "checkpoint.every_steps": 3}
    assert main(command(packed, tmp_path, settings, "--recipe", "mdlm")) == 2
    assert "diverged: 5 steps in a row, up to step 7" in capsys.readouterr().err
    run = RunFolder(tmp_path)
    assert run.summary()["status"] == "failed"
    assert not should_requeue(run, "1", 137)
    last = committed(run.checkpoints)[0]
    assert (
        Checkpoint(last, verified_index(last)).tensor("exp_avg", "output.weight").isfinite().all()
    )
    assert "NaN" not in run.metrics_file.read_text()


@pytest.mark.usefixtures("no_gradient_check")
def test_the_deepest_loop_count_comes_first_and_running_out_of_memory_gives_advice(
    tmp_path, packed, monkeypatch, capsys
):
    seen = []

    def too_large(self, x, *, loops, **more):
        seen.append(loops)
        return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(LoopedTransformer, "forward", too_large)
    assert main(command(packed, tmp_path, {"budget.steps": 5, "loop.max": 50})) == 2
    assert set(seen) == {50}
    assert "engine.activation_checkpointing" in capsys.readouterr().err
    # On another rank than 0, there would be no summary of it, and srun would report a kill.
    RunFolder(tmp_path).summary_file.unlink(missing_ok=True)
    assert not should_requeue(RunFolder(tmp_path), job="1", status=137)


def test_going_from_two_ranks_to_one_and_back_follows_the_unbroken_run(tmp_path, padded):
    def both(folder, config, stop_after=None):
        settings = {"budget.steps": 12, "loop.max": 3, "batch.micro": 2, "optimizer.lr": 0.01}
        return [
            scenario(tmp_path / folder / recipe, recipe, padded, settings | own, config, stop_after)
            for recipe, own in (("loopmdm", {"preset": "tuned"}), ("mcdlm-warm", {}))
        ]

    run_on_ranks(2, both("moved", "zero2", 4), tmp_path)
    run_scenarios(both("moved", "zero3", 8))
    run_on_ranks(2, both("moved", "zero1") + both("whole", "zero2"), tmp_path)
    for recipe in ("loopmdm", "mcdlm-warm"):
        moved, whole = (RunFolder(tmp_path / name / recipe) for name in ("moved", "whole"))
        assert saved_steps(moved) == [12, 8]
        # Executed FLOPs count the masked positions, so they are equal only on the same noise.
        for key, tolerance in (("executed_flops", 0), ("loss", 1e-4)):
            columns = ([line[key] for line in run.metrics()] for run in (moved, whole))
            np.testing.assert_allclose(*columns, rtol=0, atol=tolerance)


def test_the_short_form_of_the_kill_benchmark(tmp_path, packed, monkeypatch):
    def start(flags, run):
        return start_ranks(2, "-m", "pretrain", "train", *flags, "--out", run.path)

    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    benchmark = importlib.import_module("kill")
    monkeypatch.setattr(benchmark, "start", start)
    monkeypatch.setattr(benchmark, "STEPS_PER_KILL", 8)
    (tmp_path / "data").symlink_to(packed)
    assert benchmark.run_case("mcdlm:3", kills=1, out=tmp_path)


def test_doctor_names_what_would_stop_the_job(tmp_path, packed, capsys):
    doctor = ["doctor", *small_flags(packed, {"budget.steps": 5})]
    assert main([*doctor, "--out", str(tmp_path / "run")]) == 0
    assert not (tmp_path / "run").exists()
    copy = shutil.copytree(packed, tmp_path / "data")
    min(copy.glob("train/*")).unlink()
    capsys.readouterr()
    assert (
        main(["doctor", *small_flags(copy), "--flops", "1e9", "--gpus", "3", "--out", str(copy)])
        == 2
    )
    failures = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "FAIL" in line]
    assert {"batch", "data", "output"} <= set(failures)
