import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import pretrain
from pretrain.formats.run_folder import RunFolder
from pretrain.network import foreign
from pretrain.network.foreign_trial import measured_mlp
from tests.pretrain.network.foreign_mlps import Sparse
from tests.pretrain.training.scenarios import (
    assert_same_training,
    run_on_ranks,
    run_scenarios,
    scenario,
)
from tests.support import ROOT, error_of, output_of, small_flags, small_plan, status_of

pytestmark = pytest.mark.slow

MLPS = "tests.pretrain.network.foreign_mlps"
SPARSE = {"model.mlp.kind": f"{MLPS}:Sparse", "preset": "tuned", "model.dropout": 0.0}
FROM_EXPORT = """
import sys, torch, transformers
model = transformers.AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
ids = torch.arange(8)[None]
model.generate(input_ids=ids, steps=2, max_new_tokens=2)
torch.save(model(ids).logits.detach(), sys.argv[2])
"""


@pytest.fixture(autouse=True)
def nothing_trusted(monkeypatch):
    monkeypatch.setattr(foreign, "_TRUSTED", {})


def weights_of(run):
    (file,) = (run / "model").glob("*.safetensors")
    return {name.replace("mlp.module", "mlp"): value for name, value in load_file(file).items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, packed):
    folder = tmp_path_factory.mktemp("foreign")
    usual = {"preset": "tuned", "model.block": "gpt2"}
    run_scenarios(
        [
            scenario(folder / "one", "loopmdm", packed, SPARSE),
            scenario(folder / "ours", "loopmdm", packed, usual),
            scenario(
                folder / "theirs", "loopmdm", packed, usual | {"model.mlp.kind": f"{MLPS}:Usual"}
            ),
        ]
    )
    stages = [
        scenario(folder / stage, "loopmdm", packed, SPARSE, stage)
        for stage in ("zero1", "zero2", "zero3")
    ]
    resumed = [
        scenario(folder / "resumed", "loopmdm", packed, SPARSE, "zero3", stop_after=step)
        for step in (2, None)
    ]
    run_on_ranks(2, [*stages, *resumed], folder)
    return folder


def test_our_own_mlp_from_another_package_costs_and_learns_the_same(runs):
    ours, theirs = (RunFolder(runs / name).summary() for name in ("ours", "theirs"))
    for key in ("flops", "executed_flops", "parameters"):
        assert ours[key] == theirs[key]
    torch.testing.assert_close(
        weights_of(runs / "theirs"), weights_of(runs / "ours"), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("stage", ["zero1", "zero2", "zero3"])
def test_two_ranks_train_idle_experts_to_the_weights_of_one_rank(runs, stage):
    torch.testing.assert_close(
        weights_of(runs / stage), weights_of(runs / "one"), rtol=0, atol=1e-4
    )


def test_a_stopped_run_resumes_to_the_bit(runs):
    assert_same_training(RunFolder(runs / "zero3"), RunFolder(runs / "resumed"))


def test_the_plan_counts_only_the_chosen_expert(packed):
    plan, _ = small_plan("mdlm", packed, SPARSE | {"model.mlp.count": 5})
    width, layers = plan.network.width, plan.network.layers
    expert = 2 * 40 * width
    assert plan.network.mlp.flops == 2 * (5 * width + expert)
    assert plan.parameters - plan.active_parameters == layers * 4 * expert


def test_only_the_users_word_imports_the_mlp(runs, packed, tmp_path, capsys):
    run = runs / "one"
    assert status_of("report", run, "--out", tmp_path / "report") == 0
    assert "pass --trust-code" in error_of(capsys, "sample", run)
    assert "pass --trust-code" in error_of(capsys, "export", run, "--out", tmp_path / "export")
    train = ["train", "--data", packed, "--out", tmp_path / "next", "--set"]
    assert "would import" in error_of(capsys, *train, f"continue_from={run}")
    assert "the same model.mlp" in error_of(capsys, *train, f"init_from={run}")
    assert not foreign._TRUSTED
    assert output_of(capsys, "sample", run, "--trust-code", "--steps", 2, "--json")


def test_a_class_may_gain_a_setting_but_not_a_cost(runs, tmp_path, monkeypatch, capsys):
    run, build, forward = runs / "one", Sparse.__init__, Sparse.forward
    own = ["train", "--recipe", run / "recipe.toml", "--out"]
    longer = ["--set", f"continue_from={run}", "--set", "budget.steps=6"]

    def with_a_setting(self, width, mlp_width, *, count=24, extra=False):
        build(self, width, mlp_width, count=count)

    monkeypatch.setattr(Sparse, "__init__", with_a_setting)
    assert status_of(*own, run) == 0
    monkeypatch.setattr(Sparse, "forward", lambda self, x: forward(self, forward(self, x)))
    measured_mlp.cache_clear()
    capsys.readouterr()
    status = status_of(*own, tmp_path / "longer", *longer)
    measured_mlp.cache_clear()
    assert status == 2
    assert "with the same code" in capsys.readouterr().err


def test_the_export_gives_the_models_logits(runs, tmp_path):
    assert status_of("export", runs / "one", "--out", tmp_path / "export", "--trust-code") == 0
    command = [sys.executable, "-c", FROM_EXPORT, tmp_path / "export", tmp_path / "logits.pt"]
    subprocess.run(command, check=True, cwd=ROOT)
    ours = pretrain.load(runs / "one", "cpu", trust_code=True).logits(torch.arange(8)[None])
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), ours)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": f"{MLPS}:Mixing"}, "each position by itself"),
        ({"kind": f"{MLPS}:MixingInTraining"}, "each position by itself"),
        ({"kind": f"{MLPS}:Capacity"}, "each position by itself"),
        ({"kind": f"{MLPS}:Float32"}, "BFloat16"),
        ({"kind": f"{MLPS}:Adaptive"}, "the same FLOPs for every token"),
        ({"kind": f"{MLPS}:Uncounted"}, "write its products as matmuls"),
        ({"kind": f"{MLPS}:Buffered"}, "has a buffer"),
        ({"kind": f"{MLPS}:Unsaved"}, "not among its weights"),
        ({"kind": f"{MLPS}:Narrow"}, "of the shape of its input"),
        ({"kind": f"{MLPS}:Broken"}, "fails with RuntimeError"),
        ({"kind": f"{MLPS}:Absent"}, "cannot import the MLP"),
        ({"kind": f"{MLPS}:Sparse", "counts": 3}, "did you mean"),
        ({"count": 3}, "model.mlp needs a kind"),
    ],
)
def test_a_faulty_mlp_is_refused_by_the_plan(packed, capsys, settings, message):
    flags = small_flags(packed, {f"model.mlp.{key}": value for key, value in settings.items()})
    assert message in error_of(capsys, "plan", *flags)


def test_the_example_passes_the_checks(packed, monkeypatch):
    monkeypatch.syspath_prepend(example := ROOT / "examples/capped-mdlm")
    assert status_of("check-recipe", example / "experts.toml", "--data", packed) == 0
