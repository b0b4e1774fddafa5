"""How ranks find each other."""

import logging
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
from torch.distributed import HashStore

from data_pipeline import UserError
from pretrain.formats.run_folder import RunFolder
from pretrain.training.launching import process_group
from pretrain.training.launching.launch import Place
from tests.ranks import exit_codes, free_port, start_ranks
from tests.support import small_flags, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_says_whom_it_waits_for_and_gives_up(monkeypatch, caplog, rank):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    monkeypatch.setattr(process_group, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(process_group, "RENDEZVOUS_TIMEOUT", timedelta(seconds=0.5))
    caplog.set_level(logging.INFO, "pretrain")
    with pytest.raises(ConnectionError, match="gave up waiting for all 8 ranks"):
        process_group.shared_store(Place(rank=rank, world=8, local_rank=rank))
    assert caplog.text.count("waiting for all 8 ranks") == 1


@pytest.mark.parametrize(
    ("gpus", "may_share", "refused"),
    [("aba", False, True), ("aba", True, False), ("abc", False, False)],
)
def test_ranks_that_would_share_a_gpu_are_refused_by_name(monkeypatch, gpus, may_share, refused):
    monkeypatch.setattr(
        process_group, "gpu_identity", lambda device: f"GPU-{gpus[device.index]} on n1"
    )
    store = HashStore()

    def agree(rank):
        place = Place(rank=rank, world=3)
        try:
            process_group.agree_on_devices(
                store, place, lambda: torch.device("cuda", rank), may_share=may_share
            )
        except UserError as error:
            return str(error)
        return ""

    with ThreadPoolExecutor(3) as threads:
        (message,) = set(threads.map(agree, range(3)))
    assert (
        ("ranks 0 and 2 would share one GPU (GPU-a on n1)" in message) == refused == bool(message)
    )


@pytest.mark.slow
def test_two_ranks_on_one_machine_listen_on_the_loopback_address_alone(tmp_path, packed):
    command = ["train", *small_flags(packed, {"budget.steps": 100_000}), "--out", tmp_path]
    ranks = start_ranks(2, "-m", "pretrain", *command, stderr=subprocess.PIPE, text=True)
    run = RunFolder(tmp_path)
    wait_until(run.metrics)
    sockets = [each for rank in ranks for each in psutil.Process(rank.pid).net_connections()]
    run.stop_file.touch()
    assert exit_codes(ranks, 60) == [75, 75]
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert "[W" not in ranks[0].stderr.read()
