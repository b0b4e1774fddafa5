"""Continuing from a parent that is copied, pruned or deleted."""

import shutil

import pytest

from pretrain.formats.run_folder import RunFolder, committed
from pretrain.planning.parent import current_history
from pretrain.planning.plan import make_plan
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training import loop
from tests.pretrain.experiments.test_trunks import write
from tests.pretrain.training.scenarios import CONSTANT, assert_same_training
from tests.support import ROOT, error_of, file_contents, small_flags, status_of

pytestmark = pytest.mark.slow


@pytest.fixture
def parent(tmp_path, packed):
    flags = small_flags(packed, CONSTANT | {"budget.steps": 4, "checkpoint.every_steps": 2})
    assert status_of("train", "--recipe", "mdlm", *flags, "--out", tmp_path / "parent") == 0
    return RunFolder(tmp_path / "parent")


def going_on(source):
    return ["train", "--set", f"continue_from={source}", "--set", "budget.steps=10"]


def test_one_copied_checkpoint_is_enough_and_the_run_outlives_it(
    parent, tmp_path, packed, monkeypatch, capsys
):
    assert status_of(*going_on(parent.path), "--out", tmp_path / "at home") == 0
    copy = shutil.copytree(committed(parent.checkpoints)[0], tmp_path / "elsewhere/latest")
    data = shutil.copytree(packed, tmp_path / "elsewhere/data")
    shutil.rmtree(parent.path)
    monkeypatch.setenv("DLM_RUNS", str(tmp_path / "runs"))
    command = [*going_on(copy), "--data", data]
    assert status_of(*command) == 0
    child = RunFolder(tmp_path / "runs/mdlm-tiny")
    weights = file_contents(tmp_path / "at home", "model/*.safetensors")
    assert file_contents(child.path, "model/*.safetensors") == weights

    shutil.rmtree(copy)
    shutil.rmtree(child.model)
    assert "name that run with --out" in error_of(capsys, *command)
    assert status_of(*command, "--out", child.path) == 0
    assert file_contents(child.path, "model/*.safetensors") == weights


def test_a_parent_has_the_history_that_it_had_in_the_release_that_trained_it():
    """Otherwise seeds that were continued on both sides of an upgrade would be two methods."""
    released = ROOT / "tests/fixtures/v2-0.3.0"
    source = f"continue_from={released / 'run'}"
    recipe, _ = resolve(
        RunFlags(
            str(released / "run/recipe.toml"), data=[str(released / "data")], assignments=[source]
        )
    )
    parent = make_plan(recipe).parent
    assert parent.history == "853c74e563cb8da7"
    assert current_history(parent.model_copy(update={"history": "an older one"})) == parent.history


def test_a_released_checkpoint_says_what_it_needs_beside_it(tmp_path, capsys):
    released = ROOT / "tests/fixtures/v1-0.2.0"
    copy = shutil.copytree(released / "run/checkpoints/step-00000004", tmp_path / "copy")
    command = [*going_on(copy), "--data", released / "data", "--out", tmp_path / "child"]
    assert "copy its run's recipe.toml and summary.json" in error_of(capsys, *command)
    for name in ("recipe.toml", "summary.json"):
        shutil.copy(released / "run" / name, copy)
    assert status_of(*command) == 0
    assert RunFolder(tmp_path / "child").summary()["parent"]["step"] == 4


def test_a_checkpoint_that_a_live_parent_prunes_gives_way_to_the_next(
    parent, tmp_path, monkeypatch, capsys
):
    assert status_of(*going_on(parent.path), "--out", tmp_path / "calm") == 0
    newer, older = committed(parent.checkpoints)
    hidden = newer.rename(tmp_path / "unfinished")
    real = loop.parents_checkpoint

    def while_it_saves(planned, ranks):
        if hidden.exists():
            hidden.rename(newer)
            shutil.rmtree(older)
        checkpoint = real(planned, ranks)
        shutil.rmtree(checkpoint.folder)
        return checkpoint

    monkeypatch.setattr(loop, "parents_checkpoint", while_it_saves)
    assert status_of(*going_on(parent.path), "--out", tmp_path / "raced") == 0
    assert_same_training(RunFolder(tmp_path / "calm"), RunFolder(tmp_path / "raced"))


def test_a_branch_whose_trunk_lost_its_checkpoints_trains_by_itself(tmp_path, packed):
    file = write(tmp_path / "sweep.toml", packed, [1e8, 2e8])
    assert status_of("sweep", "submit", "--local", file) == 0
    branch, trunk = map(RunFolder, sorted(tmp_path.glob("sweep/loopmdm*")))
    before = RunFolder(branch.path.rename(tmp_path / "before"))
    shutil.rmtree(trunk.checkpoints)
    assert status_of("sweep", "submit", "--local", file) == 0
    assert branch.summary()["parent"] is None
    assert_same_training(before, branch)
