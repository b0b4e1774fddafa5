"""Other packages' modules, and the three example packages, which also bring a state and a noise."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pretrain
from data_pipeline import UserError
from pretrain.flops import Accountant, Passes
from pretrain.formats.run_folder import RunFolder
from pretrain.network import foreign
from pretrain.network.foreign_trial import measured
from pretrain.network.inputs import Inputs
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.memory import activation_bytes, loop_bytes
from pretrain.training.plugin_checks import check_hidden_tokens
from pretrain.training.step.optimizer import parameter_groups
from pretrain.training.tools.contract import counted_flops
from tests import oracle
from tests.pretrain.network.foreign_modules import Peeking, Sparse
from tests.pretrain.planning.test_memory import saved_bytes
from tests.pretrain.sampling.test_samplers import sample
from tests.pretrain.training.scenarios import (
    assert_same_training,
    run_on_ranks,
    run_scenarios,
    scenario,
)
from tests.support import (
    IDEAS,
    error_of,
    output_of,
    small_flags,
    small_plan,
    status_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ideas_installed")]

HERE = "tests.pretrain.network.foreign_modules"


def modules(**names):
    return {f"modules.{place}.kind": f"{HERE}:{name}" for place, name in names.items()}


# Adam's usual epsilon would blow up the rounding in a gradient of zero.
TUNED = {"preset": "tuned", "optimizer.eps": 1e-5}
EVERYWHERE = modules(mlp="Sparse", attention="Differential", loop="Adapter", input="Tables")
ALL = EVERYWHERE | modules(head="Doubt") | TUNED | {"objective.kind": f"{HERE}:Doubting"}
METHODS = {"all": ("loopmdm", ALL)} | {name: (str(file), TUNED) for name, file in IDEAS.items()}
AS_OURS = {
    "ours": {},
    "parts": modules(mlp="Usual", attention="UsualAttention", loop="UsualLoop"),
    "layer": modules(layer="UsualLayer"),
}
FROM_EXPORTS = """
import json, sys, torch, transformers
for folder in sys.argv[1:]:
    model = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    ids = torch.arange(2, 10)[None]
    model(ids, labels=ids).loss.backward()
    print(json.dumps(model.generate(input_ids=ids[:, :0], steps=4, seed=0)[0].tolist()))
"""


@pytest.fixture(autouse=True)
def nothing_trusted(monkeypatch):
    monkeypatch.setattr(foreign, "_TRUSTED", {})


def weights_of(run):
    (file,) = (run / "model").glob("*.safetensors")
    wrappers = r"loop_rule\.|module\.|ours\."
    return {re.sub(wrappers, "", name): value for name, value in load_file(file).items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, packed, ideas_installed):
    folder = tmp_path_factory.mktemp("foreign")

    def of(name, kind, *more, **keywords):
        recipe, settings = METHODS[name]
        if kind == "zero2":
            settings = settings | {"engine.activation_checkpointing": True}
            settings["engine.reduce_once"] = False
        return scenario(folder / name / kind, recipe, packed, settings, *more, **keywords)

    gpt2 = TUNED | {"model.block": "gpt2"}
    alone = [scenario(folder / name, "loopmdm", packed, gpt2 | AS_OURS[name]) for name in AS_OURS]
    run_scenarios(alone + [of(name, "one") for name in METHODS])
    stages = [of(name, stage, stage) for name in METHODS for stage in ("zero1", "zero3")]
    resumed = [of(name, "resumed", "zero3", stop_after=n) for name in METHODS for n in (2, None)]
    run_on_ranks(2, [*stages, of("all", "zero2"), *resumed], folder)
    return folder


@pytest.mark.parametrize("name", ["parts", "layer"])
def test_loopmdm_from_another_package_costs_and_learns_the_same(runs, name):
    ours, theirs = (RunFolder(runs / each).summary() for each in ("ours", name))
    for key in ("flops", "parameters", "active_parameters"):
        assert ours[key] == theirs[key]
    torch.testing.assert_close(
        weights_of(runs / name), weights_of(runs / "ours"), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("name", METHODS)
def test_two_ranks_reach_the_weights_of_one_and_resume_to_the_bit(runs, name):
    for stage in sorted((runs / name).glob("zero*")):
        torch.testing.assert_close(
            weights_of(stage), weights_of(runs / name / "one"), rtol=0, atol=1e-5
        )
    assert_same_training(RunFolder(runs / name / "zero3"), RunFolder(runs / name / "resumed"))


def test_a_checkpoint_with_a_damaged_config_gives_way_to_the_one_before(runs, packed, tmp_path):
    recipe, settings = METHODS["experts"]
    settings = settings | {"checkpoint.every_steps": 1}
    run_scenarios([scenario(tmp_path, recipe, packed, settings, stop_after=3)])
    (tmp_path / "checkpoints/step-00000003/config.json").write_text("{")
    run_scenarios([scenario(tmp_path, recipe, packed, settings)])
    assert (tmp_path / "checkpoints/damaged-step-00000003").is_dir()
    unbroken = weights_of(runs / "experts/one")
    torch.testing.assert_close(weights_of(tmp_path), unbroken, rtol=0, atol=0)


def test_exports_give_the_models_samples(runs, tmp_path):
    for name in METHODS:
        assert (
            status_of("export", runs / name / "one", "--out", tmp_path / name, "--trust-code") == 0
        )
    command = [sys.executable, "-c", FROM_EXPORTS, *(tmp_path / name for name in METHODS)]
    installed = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    lines = subprocess.check_output(command, env=installed).splitlines()
    for name, line in zip(METHODS, lines, strict=True):
        defaults = json.loads((tmp_path / name / "generation_config.json").read_text())
        model = pretrain.load(runs / name / "one", "cpu", trust_code=True)
        (ours,) = model.generate(steps=4, sampler=defaults["sampler"])
        assert json.loads(line) == ours.ids[1:-1]


def test_a_modules_loss_is_added_as_a_mean_over_rows(packed, tmp_path):
    """When every token takes all experts, each of the three layers has a balance of 1."""
    losses = []
    for balance in (0.0, 1.0):
        settings = {"modules.mlp.balance": balance, "modules.mlp.active": 8, "batch.micro": 2}
        run = tmp_path / str(balance)
        run_scenarios([scenario(run, str(IDEAS["experts"]), packed, settings)])
        losses.append(RunFolder(run).metrics()[0]["loss"])
    assert losses[1] - losses[0] == pytest.approx(3, abs=1e-4)


def test_only_the_users_word_imports_a_module_or_a_noise(runs, packed, tmp_path, capsys):
    for name, kind in (("all", f"{HERE}:Differential"), ("gidd", "dlm_gidd:Gidd")):
        run = runs / name / "one"
        assert status_of("report", run, "--out", tmp_path / name) == 0
        assert re.search(f"needs {kind}.*pass --trust-code", error_of(capsys, "sample", run))
        assert "--trust-code" in error_of(capsys, "export", run, "--out", tmp_path / "export")
    run = runs / "all" / "one"
    train = ["train", "--data", packed, "--out", tmp_path / "next", "--set"]
    assert "would import" in error_of(capsys, *train, f"continue_from={runs / 'parts'}")
    assert "give both the same" in error_of(capsys, *train, f"init_from={run}")
    assert not foreign._TRUSTED
    sampler = ["--sampler", f"{HERE}:least_doubt"]
    assert output_of(capsys, "sample", run, "--trust-code", *sampler, "--json")


def test_compare_scores_the_code_that_its_recipes_name(packed, tmp_path, capsys):
    flags = small_flags(packed, {"budget.steps": 2, "modules.mlp.count": 3})
    assert (
        status_of("compare", "--recipes", "mdlm", *IDEAS.values(), "--out", tmp_path, *flags) == 0
    )
    assert all(list((tmp_path / name).glob("*/few-step*.json")) for name in IDEAS)


def test_a_class_may_gain_a_setting_but_not_another_output(runs, tmp_path, monkeypatch, capsys):
    run, build, forward = runs / "all" / "one", Sparse.__init__, Sparse.forward
    own = ["train", "--recipe", run / "recipe.toml", "--out"]
    longer = ["--set", f"continue_from={run}", "--set", "budget.steps=6"]

    def with_a_setting(self, width, mlp_width, *, count=12, extra=False):
        build(self, width, mlp_width, count=count)

    monkeypatch.setattr(Sparse, "__init__", with_a_setting)
    assert status_of(*own, run) == 0
    monkeypatch.setattr(Sparse, "forward", lambda self, x: forward(self, 1.1 * x))
    measured.cache_clear()
    capsys.readouterr()
    statuses = (
        status_of(*own, tmp_path / "longer", *longer),
        status_of("sample", run, "--trust-code"),
    )
    measured.cache_clear()
    assert statuses == (2, 2)
    assert capsys.readouterr().err.count("restore its code") == 2


def random_network(config):
    return oracle.random_network(config).eval()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("loopmdm", EVERYWHERE),
        ("loopbd3lm", EVERYWHERE),
        ("mdlm", modules(attention="Scores", mlp="Chunked")),
    ],
)
def test_the_flops_are_torchs(packed, recipe, settings):
    config = small_plan(recipe, packed, settings | {"model.length": 100})[0].network
    network, ids = random_network(config), torch.randint(2, 99, (2, 100))
    counted = counted_flops(lambda: network(Inputs(ids, clean=ids), loops=3).sum(), network)
    executed = Accountant(config).executed(Passes(2), 3, projections=0)
    assert executed == pytest.approx(counted, rel=1e-4)


def test_the_cost_of_a_very_long_row_is_extrapolated(packed):
    plan, _ = small_plan(
        "mdlm", packed, modules(mlp="Scores") | {"model.length": 2500, "batch.size": 1}
    )
    assert plan.network.module("mlp").flops == 4 * 2500 * 16 + 2 * 3 * 16


def test_a_doubled_row_equals_a_plain_one_when_a_layer_attends_twice(packed):
    network = random_network(small_plan("bd3lm", packed, modules(attention="Twice"))[0].network)
    ids = torch.randint(2, 99, (2, 16))
    torch.testing.assert_close(network(Inputs(ids, clean=ids)), network(Inputs(ids)))


def test_a_state_from_clean_tokens_fails_the_checks():
    with pytest.raises(UserError, match="see tokens that it scores"):
        check_hidden_tokens(Peeking(kind="peeking"))


def test_only_padded_rows_refuse_a_module_that_reads_padding(padded):
    with pytest.raises(UserError, match="name `attended`"):
        small_plan("mdlm", padded, modules(mlp="Scores"))
    assert small_plan("loopmdm", padded, EVERYWHERE)[0].network.modules


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [EVERYWHERE, AS_OURS["layer"]])
def test_the_memory_is_near_what_autograd_saves(packed, settings, precision):
    plan, _ = small_plan("loopmdm", packed, settings | {"model.width": 96, "model.length": 64})
    network = LoopedTransformer(plan.network).to(getattr(torch, precision))
    per_token = (saved_bytes(network, 2) - saved_bytes(network, 1)) / (4 * 64)
    estimate = activation_bytes(plan, precision, "cpu") + loop_bytes(plan)
    assert estimate == pytest.approx(per_token, rel=0.25)


def test_the_plan_counts_only_the_chosen_expert(packed):
    plan, _ = small_plan("mdlm", packed, modules(mlp="Sparse") | {"modules.mlp.count": 5})
    width, layers = plan.network.width, plan.network.layers
    expert = 2 * 40 * width
    assert plan.network.module("mlp").flops == 2 * (5 * width + expert)
    assert plan.parameters - plan.active_parameters == layers * 4 * expert


def test_matrices_tables_and_convolutions_each_get_their_own_optimizer(packed):
    settings = modules(input="Tables", attention="Scores", loop="Adapter") | TUNED
    plan, _ = small_plan("loopmdm", packed, settings)
    weights = LoopedTransformer(plan.network).weights()
    groups = parameter_groups(weights, plan.recipe.optimizer, plan.network)
    of = {id(each): (own["by_muon"], own["lr_ratio"]) for own in groups for each in own["params"]}
    assert of[id(weights["own_input.module.hashed.weight"])] == of[id(weights["embedding.weight"])]
    assert (
        of[id(weights["loop_rule.module.both.weight"])] == of[id(weights["blocks.0.mlp.up.weight"])]
    )
    assert of[id(weights["blocks.0.attention.module.near.weight"])] == (False, 1.0)


@pytest.mark.parametrize(("recipe", "noise"), [("ar", "none"), ("loopbd3lm", "masked")])
def test_a_cache_gives_the_greedy_tokens_of_whole_rows(packed, recipe, noise):
    network = random_network(small_plan(recipe, packed, EVERYWHERE | {"loop.max": 2})[0].network)
    written = sample(network, noise, 1, length=12, given=1, sampler="left-to-right", temperature=0)
    for place in range(1, 12):
        ids = written.ids.clone()
        ids[:, place:] = network.config.mask_id
        states = network(Inputs(ids, clean=ids), loops=2)[0, place - (noise == "none")]
        assert network.output.logits(states).argmax() == written.ids[0, place]


def test_a_sampler_hands_each_call_the_states_of_the_one_before(packed):
    network = random_network(small_plan(str(IDEAS["loopholing"]), packed)[0].network)
    calls = []
    network.register_forward_hook(lambda _, given, states: calls.append((given[0], states)))
    sample(network, "masked", 2, length=8, sampler="spread", steps=4, loops=1)
    previous = torch.zeros(2, 8, 16)
    for inputs, states in calls[:4]:
        torch.testing.assert_close(inputs.previous.float(), previous.float())
        previous = states
    assert not np.allclose(network(replace(inputs, previous=None)).detach(), states)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("mdlm", modules(mlp="MixingRows"), "each row by itself"),
        ("mdlm", modules(mlp="LossOfTheBatch"), "each row by itself"),
        ("mdlm", modules(mlp="OneLoss"), "one value for each row"),
        ("ar", modules(mlp="MixingInTraining"), "must stay hidden"),
        ("ar", modules(input="NextToken"), "must stay hidden"),
        ("bd3lm", modules(mlp="Capacity"), "must stay hidden"),
        ("mdlm", modules(mlp="Scores") | {"data.within_documents": True}, "must stay hidden"),
        ("loopbd3lm", modules(loop="LateLeak"), "must stay hidden"),
        ("mdlm", modules(mlp="Float32"), "BFloat16"),
        ("mdlm", modules(mlp="Adaptive"), "the same FLOPs"),
        ("mdlm", modules(mlp="Uncounted"), "write its products as matmuls"),
        ("mdlm", modules(mlp="Buffered"), "has a buffer"),
        ("mdlm", modules(mlp="Unsaved"), "not among its weights"),
        ("mdlm", modules(mlp="Narrow"), "of the shape of its input"),
        ("mdlm", modules(mlp="Broken"), "fails with RuntimeError"),
        ("mdlm", modules(mlp="Absent"), "cannot import"),
        ("mdlm", modules(mlp="Unoffered"), "asks for ids in forward"),
        ("mdlm", modules(mpl="Usual"), "did you mean"),
        ("mdlm", modules(mlp="Usual", layer="UsualLayer"), "takes the place of"),
        ("mdlm", modules(mlp="Sparse") | {"modules.mlp.counts": 3}, "did you mean"),
        ("mdlm", {"modules.mlp.count": 3}, "name the class in modules.mlp.kind"),
        ("mdlm", modules(input="Stateful"), "`uses_state`"),
        ("mdlm", modules(loop="UsualLoop"), "a loop.max over 1"),
        ("loopmdm", modules(loop="TwoLoops"), "exactly once"),
        (IDEAS["loopholing"], {"objective.block_length": 4}, "a state needs whole rows"),
    ],
)
def test_a_faulty_module_is_refused_by_the_plan(packed, capsys, recipe, settings, message):
    assert message in error_of(capsys, "plan", "--recipe", recipe, *small_flags(packed, settings))


def test_the_checks_find_an_idle_weight_and_randomness_by_rank(packed, tmp_path, capsys):
    (recipe := tmp_path / "own.toml").write_text(f'modules.mlp.kind = "{HERE}:OwnDropout"')
    assert status_of("check-recipe", recipe, "--data", packed) == 2
    failed = re.findall(r"^FAIL (.*)", capsys.readouterr().out, re.MULTILINE)
    assert len(failed) == 2
    assert "such as mlp.module.spare.bias" in failed[0]
    assert "away from one rank's" in failed[1]


def test_an_example_passes_the_checks(packed):
    assert status_of("check-recipe", IDEAS["loopholing"], "--data", packed) == 0
