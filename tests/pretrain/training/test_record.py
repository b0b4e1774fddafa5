"""A run's record is written once, and is all that resuming needs."""

import json
import os
import shutil
import stat

import pytest

from pretrain.formats.record import read_record
from pretrain.formats.run_folder import RunFolder, committed
from tests.pretrain.training.scenarios import (
    as_released,
    assert_same_training,
    run_scenarios,
    scenario,
)
from tests.support import error_of, small_flags, status_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory, trained, packed):
    """A whole run from an initial model, and the same run stopped. The model is gone."""
    root = tmp_path_factory.mktemp("fine-tuned")
    source = shutil.copytree(trained("mdlm"), root / "source")
    settings = {"init_from": str(source), "model.mlp_width": 64}
    run_scenarios(
        [
            scenario(root / "whole", "loopmdm", packed, settings),
            scenario(root / "stopped", "loopmdm", packed, settings, stop_after=2),
        ]
    )
    shutil.rmtree(source)
    return RunFolder(root / "whole"), RunFolder(root / "stopped")


@pytest.fixture
def stopped(fine_tuned, tmp_path):
    return RunFolder(shutil.copytree(fine_tuned[1].path, tmp_path / "run"))


def resume(run):
    return ["train", "--recipe", run.recipe_file, "--out", run.path]


def alter_the_first_row(path):
    record = json.loads(path.read_text())
    record["position"]["row"] += 1
    path.write_text(json.dumps(record))


@pytest.mark.parametrize("harm", [os.unlink, alter_the_first_row])
def test_checkpoints_stand_in_for_the_record_and_the_summary(fine_tuned, stopped, harm):
    before = stopped.record_file.read_bytes()
    assert read_record(committed(stopped.checkpoints)[0]) == read_record(stopped.path)
    harm(stopped.record_file)
    stopped.summary_file.unlink()
    assert status_of(*resume(stopped)) == 0
    assert_same_training(fine_tuned[0], stopped)
    assert stopped.record_file.read_bytes() == before


def test_the_record_outlasts_moved_data_and_notices_an_edited_recipe(stopped, packed, capsys):
    before = stopped.record_file.read_bytes()
    recipe = stopped.recipe_file.read_text()
    stopped.recipe_file.write_text(recipe.replace("seed = 0", "seed = 1"))
    assert "seed was 0, and is now 1" in error_of(capsys, *resume(stopped))
    stopped.recipe_file.write_text(recipe)
    moved = shutil.copytree(packed, stopped.path.parent / "moved")
    assert status_of(*resume(stopped), "--data", moved) == 0
    assert stopped.record_file.read_bytes() == before


def test_another_start_is_refused(stopped, trained, capsys):
    other = trained("mdlm", seed=1)
    assert "other weights" in error_of(capsys, *resume(stopped), "--set", f"init_from={other}")


@pytest.mark.parametrize("version", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("has_summary", [True, False])
def test_a_released_run_keeps_its_initial_model_and_its_first_row(
    trained, packed, tmp_path, version, has_summary
):
    settings = {"init_from": str(trained("mdlm")), "budget.steps": 2}
    command = ["train", "--recipe", "mdlm", *small_flags(packed, settings), "--out", tmp_path]
    assert status_of(*command) == 0
    run = RunFolder(tmp_path)
    today = read_record(tmp_path)
    assert today.position.row > 0
    as_released(run, version)
    if not has_summary:
        run.summary_file.unlink()
    shutil.rmtree(run.model)
    assert status_of(*command) == 0
    implied = {"keeps_unscored_rows": True} | ({"position": None} if version == "0.1.0" else {})
    assert read_record(tmp_path) == today.model_copy(update=implied)


def test_all_that_a_run_saves_reaches_the_disk_under_its_name(packed, tmp_path, monkeypatch):
    flushed = set()

    def fsync(descriptor):
        status = os.fstat(descriptor)
        if stat.S_ISDIR(status.st_mode):
            flushed.update((entry.inode(), entry.name) for entry in os.scandir(descriptor))
        else:
            flushed.add((status.st_ino, status.st_size, status.st_mtime_ns))

    monkeypatch.setattr(os, "fsync", fsync)
    settings = {"budget.steps": 2, "checkpoint.milestones": [0.5]}
    assert status_of("train", *small_flags(packed, settings), "--out", tmp_path) == 0
    saved = [path for path in tmp_path.rglob("*") if not path.name.startswith(".")]
    assert len([path for path in saved if path.suffix == ".safetensors"]) == 4
    for path in saved:
        status = path.stat()
        assert (status.st_ino, path.name) in flushed, path
        assert path.is_dir() or (status.st_ino, status.st_size, status.st_mtime_ns) in flushed, path
