"""Runs of ar-draft: their cost, their trunk, their ranks, and what commands make of them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import pretrain
from pretrain.formats.run_folder import RunFolder
from tests.pretrain.training.scenarios import (
    assert_same_training,
    run_on_ranks,
    run_scenarios,
    scenario,
)
from tests.support import SMALL, small_flags, small_plan, status_of

pytestmark = pytest.mark.slow

LOOPED = {"preset": "tuned", "loop.max": 2, "objective.begin": 0.5, "optimizer.eps": 1e-5}


def test_it_costs_what_ar_does_until_it_begins(packed):
    plain, drafting = (
        small_plan(name, packed, {"budget.steps": 10})[0] for name in ("ar", "ar-draft")
    )
    a_step = plain.last.flops // 10
    assert [step.flops // a_step for step in drafting.steps()] == [*range(1, 10), 11]


def test_two_ranks_reach_the_weights_of_one_and_resume_to_the_bit(packed, prompted, tmp_path):
    data = {"zero1": packed, "zero2": prompted, "zero3": packed}
    run_scenarios([scenario(tmp_path / f"one-{s}", "ar-draft", data[s], LOOPED) for s in data])
    stages = [scenario(tmp_path / stage, "ar-draft", data[stage], LOOPED, stage) for stage in data]
    resumed = [
        scenario(tmp_path / "resumed", "ar-draft", packed, LOOPED, "zero3", n) for n in (2, None)
    ]
    run_on_ranks(2, stages + resumed, tmp_path)
    for stage in data:
        one, two = (
            load_file(tmp_path / name / "model/model.safetensors")
            for name in (f"one-{stage}", stage)
        )
        torch.testing.assert_close(two, one, rtol=0, atol=1e-5)
    assert_same_training(RunFolder(tmp_path / "zero3"), RunFolder(tmp_path / "resumed"))


def test_a_branch_of_ars_trunk_equals_a_run_of_its_own(packed, tmp_path):
    settings = SMALL | {"budget.steps": 10, "preset": "tuned"}
    lines = [f"{key} = {json.dumps(value)}" for key, value in settings.items()]
    grid = '[[grid]]\nrecipe = ["ar-draft", "ar"]'
    (file := tmp_path / "pair.toml").write_text(
        "\n".join(["share_trunk = true", "[set]", *lines, grid])
    )
    assert status_of("sweep", "submit", file, "--local", "--data", packed, "--out", tmp_path) == 0
    flags = small_flags(packed, settings)
    assert status_of("train", "--recipe", "ar-draft", *flags, "--out", tmp_path / "alone") == 0
    parent = RunFolder(tmp_path / "ar-draft").summary()["parent"]
    assert (parent["step"], parent["changed_keys"]) == (9, [])
    branch, alone = (pretrain.load(tmp_path / name, "cpu") for name in ("ar-draft", "alone"))
    torch.testing.assert_close(
        branch.network.state_dict(), alone.network.state_dict(), rtol=0, atol=0
    )
    drafted, plain = (
        branch.generate(prompt="The", sampler=name, temperature=0, max_new_tokens=30)[0]
        for name in ("verify", "left-to-right")
    )
    assert drafted.ids == plain.ids


def test_compare_puts_it_on_the_plots_of_calls_and_seconds(packed, tmp_path):
    flags = small_flags(packed, {"budget.steps": 10})
    assert status_of("compare", "--recipes", "ar", "ar-draft", *flags, "--out", tmp_path) == 0
    assert "ar-draft, spread" in (tmp_path / "report/tables/speed-and-quality.csv").read_text()
    assert (tmp_path / "report/plots/few-steps-by-seconds.png").exists()
