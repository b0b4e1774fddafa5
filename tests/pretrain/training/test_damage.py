"""Damaged data, summaries, configs and half-written checkpoints."""

import json
import os
import shutil
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import data_pipeline
import pretrain
from data_pipeline import UserError, shards
from data_pipeline.manifest import read_manifest
from pretrain.data.batches import Corpus, Rows
from pretrain.formats.checkpoint import verified_index
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.training import loop
from pretrain.training.saving.metrics import Metrics
from tests.pretrain.training.scenarios import run_on_ranks, run_scenarios, scenario
from tests.support import (
    ROOT,
    error_of,
    file_contents,
    small_flags,
    small_plan,
    status_of,
    wait_until,
)

pytestmark = pytest.mark.slow


def train(data, out, settings=None):
    return ["train", *small_flags(data, {"budget.steps": 4} | (settings or {})), "--out", out]


def overwrite(path, byte):
    """4 KiB in the middle of a shard, which is among its ids."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(byte * 4096)


@pytest.fixture
def data(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "data")


@pytest.fixture
def many_shards(tmp_path, prose, tokenizer):
    files = [tmp_path / f"{number:03}.txt" for number in range(100)]
    for number, file in enumerate(files):
        file.write_text(prose[500 * number :][:500], "utf-8")
    data_pipeline.prepare(files, tmp_path / "many", tokenizer, task_bytes=1, val_last=3)
    return tmp_path / "many"


@pytest.mark.parametrize("byte", [b"\0", b"\xff"], ids=["zeroed", "past the vocabulary"])
def test_a_damaged_shard_stops_a_resumed_run_and_doctor(data, tmp_path, capsys, byte):
    command = train(data, tmp_path / "run", {"checkpoint.every_steps": 2})
    assert status_of(*command) == 0
    for lost in ("model", "checkpoints/step-00000004"):
        shutil.rmtree(tmp_path / "run" / lost)
    for shard in data.glob("train/*"):
        overwrite(shard, byte)
    assert "its checksum differs" in error_of(capsys, *command)
    assert status_of("doctor", *command[1:]) == 2
    assert "FAIL shards" in capsys.readouterr().out


def test_a_damaged_shard_gives_no_score(trained, data, capsys):
    (shard, *_) = data.glob("validation/*")
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    assert "checksum" in error_of(capsys, "eval", trained("mdlm"), "nll", "--data", data)


def test_a_run_starts_after_checking_only_the_shards_that_come_next(
    many_shards, tmp_path, monkeypatch
):
    checksum, checked = shards.checksum, []
    monkeypatch.setattr(shards, "checksum", lambda path: checked.append(path) or checksum(path))
    settings = {"batch.size": 2, "budget.steps": 400, "validation.count": 1}
    run_scenarios([scenario(tmp_path / "run", "mdlm", many_shards, settings, stop_after=1)])
    in_all = len(read_manifest(many_shards).splits["train"].shards)
    assert 0 < len(checked) == len(set(checked)) < in_all / 2


def test_two_ranks_save_their_work_before_a_shard_that_one_finds_damaged(many_shards, tmp_path):
    rows = Rows(Corpus([many_shards], [], 16, True), "train", 0)
    early = rows.shards_under(np.arange(2 * 12))
    late = next(s for s in rows.shards_under(np.arange(24, 60)) if s not in early)
    path = many_shards / late.split.info.shards[late.number].file
    sound = path.read_bytes()
    settings = {"batch.size": 2, "budget.steps": 40, "validation.count": 1}
    path.write_bytes(sound[:-20] + bytes([sound[-20] ^ 1]) + sound[-19:])
    run = RunFolder(tmp_path / "run")
    run_on_ranks(2, [scenario(run.path, "mdlm", many_shards, settings)], tmp_path)
    summary = run.summary()
    assert (summary["status"], summary["needs_user"]) == ("failed", True)
    assert path.name in summary["error"]
    assert 12 <= summary["steps"] == verified_index(committed(run.checkpoints)[0]).ledger.step < 30
    path.write_bytes(sound)
    run_scenarios([scenario(run.path, "mdlm", many_shards, settings)])
    assert [line["step"] for line in run.metrics()] == [*range(1, 41)]


def test_work_is_saved_before_a_damaged_shard_that_only_the_unigram_model_reads(
    many_shards, tmp_path
):
    rows = Rows(Corpus([many_shards], [], 16, True), "train", 0)
    unused = min(rows.shards - set(rows.shards_under(np.arange(2 * 6))), key=lambda s: s.number)
    path = many_shards / unused.split.info.shards[unused.number].file
    sound = path.read_bytes()
    path.write_bytes(sound[:-20] + bytes([sound[-20] ^ 1]) + sound[-19:])
    run = RunFolder(tmp_path / "run")
    settings = {"batch.size": 2, "budget.steps": 6, "validation.count": 1}
    run_scenarios([scenario(run.path, "mdlm", many_shards, settings)])
    assert path.name in run.summary()["error"]
    assert [folder.name for folder in committed(run.checkpoints)] == ["step-00000005"]


@pytest.fixture
def before_commit(monkeypatch):
    """Calls `act(folder)` when a checkpoint's parts are written, and it is not yet committed."""

    def install(act):
        describe = loop.describe_model

        def described(config, tokenizer, folder, sha256):
            describe(config, tokenizer, folder, sha256)
            act(folder)

        monkeypatch.setattr(loop, "describe_model", described)

    return install


@pytest.mark.parametrize("harm", [os.unlink, lambda part: os.truncate(part, 100)])
def test_a_lost_part_commits_nothing_and_prunes_nothing(
    packed, tmp_path, before_commit, capsys, harm
):
    names = []

    def harm_all_but_the_first(folder):
        names.append(folder.name)
        if len(names) > 1:
            harm(folder / "part-00000.safetensors")

    before_commit(harm_all_but_the_first)
    settings = {"budget.steps": 9, "checkpoint.every_steps": 2, "checkpoint.keep": 1}
    assert status_of(*train(packed, tmp_path, settings)) == 1
    assert "was not saved" in capsys.readouterr().err
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000002"]
    assert verified_index(tmp_path / "checkpoints/step-00000002").ledger.step == 2
    assert len(set(names)) == len(names) == 4
    assert RunFolder(tmp_path).summary()["needs_user"] is False


def test_one_failed_save_is_tried_again(packed, tmp_path, before_commit, capsys):
    harms = [os.unlink]
    before_commit(lambda folder: harms and harms.pop()(folder / "part-00000.safetensors"))
    assert status_of(*train(packed, tmp_path)) == 0
    assert "tried again" in capsys.readouterr().err
    assert verified_index(tmp_path / "checkpoints/step-00000004").ledger.step == 4


def test_training_goes_on_during_a_save_which_holds_its_own_step(packed, tmp_path, monkeypatch):
    from pretrain.training.saving import saver as saving

    settings = {"budget.steps": 8, "checkpoint.every_steps": 4}
    assert status_of(*train(packed, tmp_path / "plain", settings)) == 0
    run, write = RunFolder(tmp_path / "slow"), saving.save_tensors

    def slow(path, tensors):
        assert threading.current_thread() is not threading.main_thread()
        wait_until(lambda: run.metrics()[-1]["step"] == 8, seconds=30)
        write(path, tensors)

    monkeypatch.setattr(saving, "save_tensors", slow)
    assert status_of(*train(packed, run.path, settings)) == 0
    parts = "checkpoints/*/*.safetensors"
    assert file_contents(run.path, parts) == file_contents(tmp_path / "plain", parts)


@pytest.mark.parametrize(
    ("harm", "stop_after"), [(os.unlink, 2), (lambda path: os.truncate(path, 0), None)]
)
def test_a_lost_summary_is_rebuilt(packed, padded, tmp_path, capsys, harm, stop_after):
    whole, run = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "run")
    run_scenarios(
        [
            scenario(whole.path, "loopmdm", packed, {}),
            scenario(run.path, "loopmdm", packed, {}, stop_after=stop_after),
        ]
    )
    harm(run.summary_file)
    command = ["train", "--recipe", run.recipe_file, "--out", run.path]
    assert "rebuilds it" in error_of(capsys, "sample", run.path)
    assert "the data was" in error_of(capsys, *command, "--data", padded)
    assert "seed was 0" in error_of(capsys, *command, "--set", "seed=1")
    assert status_of(*command) == 0
    assert run.summary() | {"seconds": 0} == whole.summary() | {"seconds": 0}
    assert file_contents(run.model) == file_contents(whole.model)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")


def test_the_first_releases_run_resumes_without_its_summary(released):
    run = RunFolder(released / "run")
    run.summary_file.unlink()
    flags = ["--recipe", run.recipe_file, "--data", released / "data", "--out", run.path]
    assert status_of("train", *flags) == 0
    expected = json.loads((released / "expected.json").read_text())
    assert run.summary()["val_nll"] == pytest.approx(expected["val_nll"], rel=1e-4)


def test_a_model_without_checkpoints_or_summary_is_not_trained_over(packed, tmp_path, capsys):
    assert status_of(*train(packed, tmp_path)) == 0
    shutil.rmtree(tmp_path / "checkpoints")
    (tmp_path / "summary.json").write_text("")
    assert "holds a model" in error_of(capsys, *train(packed, tmp_path))


def double_the_heads(folder):
    config = json.loads((folder / "config.json").read_text())
    config["network"]["heads"] *= 2
    (folder / "config.json").write_text(json.dumps(config))


def drop_a_merge(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    del tokenizer["model"]["merges"][0]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("harm", [double_the_heads, drop_a_merge])
def test_an_altered_config_or_tokenizer_is_noticed_and_costs_no_step(packed, tmp_path, harm):
    assert status_of(*train(packed, tmp_path)) == 0
    last = tmp_path / "checkpoints/step-00000004"
    sound = file_contents(tmp_path / "model")
    for folder in (tmp_path / "model", last):
        harm(folder)
        with pytest.raises(UserError, match="damaged"):
            pretrain.load(folder)
    shutil.rmtree(tmp_path / "model")
    assert status_of(*train(packed, tmp_path)) == 0
    assert file_contents(tmp_path / "model") == sound


def test_a_config_of_the_first_release_is_held_against_its_recipe(released):
    (checkpoint,) = committed(released / "run/checkpoints")
    pretrain.load(checkpoint)
    double_the_heads(checkpoint)
    with pytest.raises(UserError, match="heads = "):
        pretrain.load(checkpoint)


def test_rows_hold_neither_mappings_nor_files_and_survive_a_touch_but_not_a_rewrite(many_shards):
    rows = Rows(Corpus([many_shards], [], 16, score_frame=True), "train", seed=0)
    everything = np.arange(len(rows))
    before = rows.read(everything).x0
    process = psutil.Process()
    held = [*process.memory_maps(), *process.open_files()]
    assert [each.path for each in held if str(many_shards) in each.path] == []
    shard = sorted(many_shards.glob("train/*"))[5]
    os.utime(shard, (0, 0))
    np.testing.assert_array_equal(rows.read(everything).x0, before)
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(UserError, match="its checksum differs"):
        rows.read(everything)


def test_a_resumption_does_not_hold_the_metrics_in_memory(tmp_path, packed):
    run = RunFolder(tmp_path)
    lines = (json.dumps({"step": step, "loss": 1.0}) + "\n" for step in range(1, 20_001))
    run.metrics_file.write_text("".join(lines))
    recipe = small_plan("mdlm", packed)[0].recipe
    tracemalloc.start()
    Metrics(run, recipe, resumed_at=19_000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < run.metrics_file.stat().st_size / 2
    assert len(run.metrics()) == 19_000
