"""Finding the other ranks, the device, and the layout of a step."""

import multiprocessing
import os
import signal
import socket
import subprocess
import time

import pytest
import torch

from pretrain.device import peak_flops
from pretrain.formats.checkpoint import verified_index
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.ranks import Ranks
from pretrain.training import autotune
from pretrain.training.launching import launch
from pretrain.training.launching.stopping import catching_signals, should_requeue
from pretrain.training.step import attention
from tests.pretrain.training.scenarios import run_scenarios, scenario
from tests.ranks import exit_codes, start_ranks
from tests.support import error_of, small_flags, small_plan, status_of

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="torch sees a GPU")


@pytest.fixture
def address_with(tmp_path, monkeypatch):
    """Rank 1's MASTER_ADDR under srun, where `scontrol` is this shell code."""

    def address(script, nodes, **variables):
        (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.delenv("MASTER_ADDR", raising=False)
        os.environ.update(SLURM_STEP_NODELIST=nodes, SLURM_JOB_ID="7", **variables)
        launch.export_place(launch.Place(rank=1, world=2))
        return os.environ["MASTER_ADDR"]

    def only_localhost(name, port):
        if name != "localhost":
            raise socket.gaierror

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(socket, "getaddrinfo", only_localhost)
    return address


@pytest.mark.parametrize(("local_world", "interface"), [("4", "lo"), ("2", None)])
def test_a_first_node_that_calls_itself_localhost_may_have_others(local_world, interface):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="1", LOCAL_WORLD_SIZE=local_world)
    launch.export_place(launch.Place(rank=0, world=4))
    assert os.environ.get("NCCL_SOCKET_IFNAME") == interface


def test_a_busy_controller_is_asked_again(address_with):
    script = 'mkdir "$0.asked" 2>/dev/null && exit 1; echo "NodeName=$3 NodeAddr=ib-$3"'
    assert address_with(script, "gpu[07-09,12],cpu3") == "ib-gpu07"


def test_private_nodes_are_found_by_name_or_through_srun(address_with):
    assert address_with("exit 1", "localhost,b") == "localhost"
    launched = {"DLM_BATCH_NODE": "n1", "SLURM_LAUNCH_NODE_IPADDR": "127.0.0.1"}
    assert address_with("exit 1", "n[1-2]", **launched) == "127.0.0.1"


def test_a_node_that_cannot_be_found_is_no_mistake_of_the_user(address_with):
    with pytest.raises(ConnectionError, match="MASTER_ADDR"):
        address_with("exit 1", "n[1-2]")


@without_gpu
@pytest.mark.parametrize(
    "given", ["SLURM_GPUS_ON_NODE=8", "SLURM_JOB_GPUS=0", "CUDA_VISIBLE_DEVICES=0,1"]
)
@pytest.mark.slow
def test_a_job_that_was_given_gpus_refuses_the_cpu(
    trained, packed, tmp_path, monkeypatch, capsys, given
):
    run, flags = trained("mdlm"), small_flags(packed, {"budget.steps": 1})
    monkeypatch.setenv(*given.split("="))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for command, remedy in (
        (["train", *flags, "--out", tmp_path], "--set engine.device=cpu"),
        (["bench", *flags, "--seconds", 1], "--set engine.device=cpu"),
        (["eval", run, "nll", "--count", 2], "--device cpu"),
    ):
        message = error_of(capsys, *command)
        assert all(part in message for part in (given, "CUDA 13.0", "driver", remedy))
        if command[0] != "bench":
            assert status_of(*command, *remedy.split()) == 0
    assert not should_requeue(RunFolder(tmp_path / "other"), "1", 2)


@pytest.mark.slow
def test_a_taken_port_gets_one_line(packed, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        script = (
            f"import os, sys; os.environ.update(WORLD_SIZE='2', MASTER_PORT='{port}');"
            "from pretrain.cli.main import main; sys.exit(main())"
        )
        command = ["-c", script, "train", *small_flags(packed), "--flops", "1e9", "--out", tmp_path]
        (process,) = start_ranks(1, *command, afresh=True, stderr=subprocess.PIPE, text=True)
        assert exit_codes([process], 120) == [2]
    (line,) = process.stderr.read().splitlines()
    assert "--master_port" in line


def test_term_ends_a_forked_worker_and_does_not_stop_the_job():
    processes = multiprocessing.get_context("fork")
    with catching_signals() as stop:
        ready = processes.Event()
        worker = processes.Process(target=lambda: (ready.set(), time.sleep(10)))
        worker.start()
        ready.wait(10)
        worker.terminate()
        worker.join()
    assert (worker.exitcode, stop.pending()) == (-signal.SIGTERM, False)


def chosen(folder):
    choices = verified_index(committed(folder / "checkpoints")[0]).choices
    return choices.zero_stage, choices.micro_batch


@pytest.mark.slow
def test_auto_takes_the_lowest_stage_then_the_largest_micro_batch_and_keeps_them(
    packed, tmp_path, monkeypatch
):
    def with_room_for(rows_by_stage):
        def fits(layout, loops):
            return layout.split.micro <= rows_by_stage[layout.deepspeed.stage]

        monkeypatch.setattr(autotune, "fits_by_estimate", lambda *_: fits)

    def train(name, config, stop_after=None, **settings):
        run_scenarios([scenario(tmp_path / name, "mdlm", packed, settings, config, stop_after)])
        return chosen(tmp_path / name)

    with_room_for({1: 0, 2: 3, 3: 8})
    assert train("auto", "auto", stop_after=1) == (2, 2)
    assert train("explicit", "zero3") == (3, 8)
    with_room_for({1: 8, 2: 8, 3: 8})
    assert train("auto", "auto", stop_after=2) == (2, 2)
    assert train("auto", "auto", **{"batch.micro": 4}) == (1, 4)


def test_the_trial_takes_the_fastest_kernel_that_is_right(packed, monkeypatch):
    plan, _ = small_plan("mdlm", packed)
    alone = Ranks(0, 1, torch.device("cpu"), None)
    # A CPU has flash and math, and refuses the others.
    assert attention.fastest_attention(plan, torch.float32, alone) == "flash"
    real = attention.AttentionTrial._prepared

    def wrong_flash(trial, name, *rows):
        one_pass = real(trial, name, *rows)
        return lambda: [tensor * (1.1 if name == "flash" else 1) for tensor in one_pass()]

    monkeypatch.setattr(attention.AttentionTrial, "_prepared", wrong_flash)
    assert attention.fastest_attention(plan, torch.float32, alone) == attention.DEFAULT


@without_gpu
@pytest.mark.slow
def test_a_named_attention_kernel_is_used_or_refused(packed, tmp_path, capsys):
    def command(name):
        settings = {"budget.steps": 1, "validation.count": 1, "engine.attention": name}
        return ["train", *small_flags(packed, settings), "--out", tmp_path / name]

    for name in ("math", "flash"):
        with torch.profiler.profile() as profile:
            assert status_of(*command(name)) == 0
        used = [e for e in profile.events() if "flash_attention_for_cpu_backward" in e.name]
        # The check of the kernel makes 11 passes of its own.
        assert (len(used) > 11) if name == "flash" else not used
    assert "use auto" in error_of(capsys, *command("cudnn"))


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA B200", 2250),
        ("NVIDIA H800", 989),
        ("NVIDIA H800 PCIe", 756),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("AMD Instinct MI300X", 1307.4),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 0),
        ("NVIDIA RTX A1000", 0),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 0),
    ],
)
def test_a_device_has_its_own_peak_or_none(name, teraflops):
    assert (peak_flops(name) or 0) == pytest.approx(teraflops * 1e12)
