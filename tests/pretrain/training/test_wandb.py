"""The real wandb client, against a server of our own."""

import json
import shutil

import pytest
import wandb

from pretrain.formats.run_folder import RunFolder
from tests.pretrain.training.scenarios import run_scenarios, scenario
from tests.pretrain.training.wandb_server import wandb_server

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Known only through the files that `wandb login --host` writes."""
    wandb.teardown()
    for name in ("WANDB_API_KEY", "WANDB_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    with wandb_server() as running:
        host = running.url.removeprefix("http://")
        (tmp_path / "netrc").write_text(f"machine {host} login user password {'a' * 40}\n")
        (tmp_path / "settings").write_text(f"[default]\nbase_url = {running.url}\n")
        yield running
        wandb.teardown()


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def train(run, packed):
    settings = {"budget.steps": 6, "checkpoint.every_steps": 2, "log.wandb": "online"}
    return lambda stop_after=None: run_scenarios(
        [scenario(run.path, "mdlm", packed, settings, stop_after=stop_after)]
    )


def history_of(server, run):
    return server.histories[json.loads((run.path / "wandb.json").read_text())["id"]]


def assert_equal_to_the_metrics(server, run):
    sent = [json.loads(line) for line in history_of(server, run)]
    assert [line["_step"] for line in sent] == [1, 2, 3, 4, 5, 6]
    for key in ("loss", "tokens_per_second"):
        assert [line[key] for line in sent] == [line[key] for line in run.metrics()]


def test_points_that_a_kill_lost_are_sent_again(server, run, train):
    train(stop_after=4)
    del history_of(server, run)[1:]
    train()
    assert len(server.histories) == 1
    assert_equal_to_the_metrics(server, run)


def test_points_past_the_checkpoint_do_not_stay_in_the_history(server, run, train):
    train(stop_after=4)
    shutil.rmtree(run.checkpoints / "step-00000004")
    train()
    assert_equal_to_the_metrics(server, run)


def test_a_server_that_takes_nothing_does_not_hold_the_run(server, run, train, monkeypatch, caplog):
    monkeypatch.setattr("pretrain.training.saving.wandb_mirror.FINISH_SECONDS", 1)
    server.takes_history = False
    train()
    assert run.finished
    assert "metrics.jsonl has it all" in caplog.text
