import json
import os
import subprocess
import sys

import pytest
import torch

from data_pipeline import UserError
from pretrain.data.batches import Rows
from pretrain.flops import Passes
from pretrain.network.transformer import LoopedTransformer
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit
from pretrain.training import autotune
from pretrain.training.tools.bench import fitting_layout, typical_steps
from tests.ranks import exit_codes, start_ranks
from tests.support import ROOT, error_of, output_of, small_flags, small_plan, status_of

pytestmark = pytest.mark.slow

ALONE = Ranks(0, 1, torch.device("cpu"), None)


def test_two_ranks_count_the_tokens_and_flops_of_both(packed, tmp_path):
    flags = ["--recipe", "mdlm", *small_flags(packed), "--ds_config", "zero3", "--seconds", "1"]
    flags += ["--set", "optimizer.kind=muon"]
    ranks = start_ranks(
        2, "-m", "pretrain", "bench", *flags, "--json", stdout=subprocess.PIPE, cwd=tmp_path
    )
    assert exit_codes(ranks) == [0, 0]
    facts, plan = (
        json.loads(ranks[0].stdout.read()),
        small_plan("mdlm", packed, {"model.mlp_width": 64})[0],
    )
    assert (ranks[1].stdout.read(), list(tmp_path.iterdir())) == (b"", [])
    steps_a_second, accountant = 1 / facts["seconds_per_step"], plan.accountant
    assert facts["tokens_per_second"] == pytest.approx(8 * 16 * steps_a_second)
    assert facts["flops_per_second"] == pytest.approx(
        accountant.charged(Passes(8), 1) * steps_a_second
    )
    half_masked = accountant.executed(Passes(8), 1, 3 * 8 * 14 // 2)
    assert facts["executed_flops_per_second"] == pytest.approx(half_masked * steps_a_second, 0.06)
    assert min(facts["save_seconds"], facts["save_background_seconds"]) > 0
    assert facts["muon"]["seconds"] > 0
    # In each of 3 layers, 5 steps on four 16 x 16 matrices and two 16 x 64 ones.
    muon = 3 * 5 * (4 * 6 * 16**3 + 2 * (4 * 16 * 16 * 64 + 2 * 16**3))
    assert facts["muon"]["share_of_flops"] == pytest.approx(muon / accountant.charged(Passes(8), 1))
    assert facts["sampling"]["network_calls"] in range(1, 9)


@pytest.mark.parametrize("recipe", ["loopcdlm", "sdtt", "duo", "ar"])
def test_plan_prices_a_run_at_the_measured_rate(recipe, capsys, tmp_path):
    shape = ["model.width=16", "model.heads=2", "model.length=16", "model.vocab=99"]
    flags = ["--recipe", recipe, "--size", "30m", *(f"--set={pair}" for pair in shape)]
    facts = output_of(capsys, "bench", *flags, "--seconds", 1, "--json")
    assert (facts["synthetic_rows"], facts["vocab"]) == (True, 99)
    # As PowerShell's > saves it.
    (saved := tmp_path / "bench.json").write_text(json.dumps(facts), "utf-16")
    flags += ["--flops", "1e11", "--bench", saved]
    plan = output_of(capsys, "plan", *flags, "--json")
    assert plan["gpu_hours"] == pytest.approx(plan["flops"] / facts["flops_per_second"] / 3600)
    assert status_of("plan", *flags) == 0
    assert "GPU" not in capsys.readouterr().out
    assert "convention" in error_of(capsys, "plan", *flags, "--set", "budget.convention=blocks")
    saved.write_text(json.dumps(plan))
    assert "not the output of" in error_of(capsys, "plan", *flags)


def test_a_few_typical_steps_have_the_mean_depth(packed):
    plan, _ = small_plan("loopmdm", packed, {"budget.steps": 4096, "loop.max": 12})
    assert [step.loops for step in typical_steps(plan, 12)] == list(range(1, 13))


@pytest.mark.parametrize(("room", "micro"), [(1, 1), (5, 4), (11, 6), (99, 12), (0, None)])
def test_the_search_finds_the_largest_micro_batch_that_runs(packed, monkeypatch, room, micro):
    plan, deepspeed = small_plan("loopcdlm", packed, {"batch.size": 12})
    rows, forward = Rows(plan.corpus, "train", 0), LoopedTransformer.forward

    def small_device(network, x, **options):
        if len(x.ids) > room and options["loops"] == plan.recipe.loop.max:
            raise torch.OutOfMemoryError
        return forward(network, x, **options)

    monkeypatch.setattr(LoopedTransformer, "forward", small_device)
    monkeypatch.setattr(
        autotune,
        "fits_by_estimate",
        lambda *_: autotune.fits_by_trial(plan, rows, ALONE, "default"),
    )
    if micro is None:
        with pytest.raises(UserError, match="micro-batch of 1 does not fit"):
            fitting_layout(plan, deepspeed, rows, ALONE)
    else:
        layout, _ = fitting_layout(plan, deepspeed, rows, ALONE)
        assert layout.split == BatchSplit(1, 12 // micro, micro)


def test_a_step_too_large_for_this_machine_is_refused_before_it_is_tried(capsys):
    assert "does not fit" in error_of(capsys, "bench", "--size", "3b", "--set", "model.layers=1000")


def test_the_gpu_script_runs_through_on_a_cpu(tmp_path):
    settings = {"SIZE": "tiny", "OUT": str(tmp_path), "PYTHON": sys.executable}
    # The parts mdlm, loopmdm, mcdlm and 1b share one function of the script.
    parts = ["tests", "passes", "1b"]
    subprocess.run([ROOT / "benchmarks/gpu.sh", *parts], env=os.environ | settings, check=True)
    assert (tmp_path / "passes.txt").read_text().count("times as fast") == 4
    assert json.loads((tmp_path / "1b.txt").read_text())["tokens_per_second"] > 0
