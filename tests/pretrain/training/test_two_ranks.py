"""Real DeepSpeed on two ranks. One launch trains every case, and the tests read the folders."""

import json

import numpy as np
import pytest
import torch

import pretrain
from pretrain.formats.checkpoint import Checkpoint, verified_index
from pretrain.formats.run_folder import RunFolder, committed
from pretrain.planning.memory import estimate_memory
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.precedence import shipped_names
from pretrain.training.step.learner import initial_network
from tests.plain_training import train_in_plain_pytorch
from tests.pretrain.training.scenarios import (
    CONSTANT,
    SPIKED,
    assert_same_training,
    run_on_ranks,
    run_scenarios,
    scenario,
)
from tests.support import file_contents, output_of, small_plan

pytestmark = pytest.mark.slow

# One short validation.
BRIEF = {"validation.count": 1, "validation.rows": 4, "validation.samples": 2}
# A large epsilon makes Adam's update follow the gradient's scale, so a wrong scale shows.
EXACT = BRIEF | {
    "budget.steps": 6,
    "validation.samples": 0,
    "batch.size": 12,
    "batch.micro": 3,
    "loop.max": 3,
    "optimizer.lr": 0.05,
    "optimizer.eps": 0.01,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup": 0.0,
    "ema.target": 0.5,
    "ema.eval": 0.3,
    "engine.activation_checkpointing": True,
}
CLIP = {"loopmdm": {"optimizer.clip": 0.8}, "mcdlm-jsd": {"optimizer.clip": 0.007}}
MUON = EXACT | {
    "preset": "tuned",
    "optimizer.lr": 0.004,
    "optimizer.clip": 1.0,
    "optimizer.embedding_lr_ratio": 4,
    "model.qk_norm": True,
}
# A step with S = 1 does not train the gate, and ZeRO must not miss its gradient.
GATED = {key: MUON[key] for key in MUON if key != "optimizer.clip"} | {"loop.begin": 0.1}
# ZeRO-2 then reduces each micro-batch, as it does where a whole gradient does not fit.
EACH = {"engine.reduce_once": False}
MATRICES = ("qkv.weight", "out.weight", "up.weight", "down.weight")
TIED = {"model.block": "swiglu", "model.tie_embeddings": True, "batch.size": 4, "batch.micro": 1}
PLAIN_CASES = {
    "loopmdm-zero2": ("loopmdm", "zero2", EXACT | CLIP["loopmdm"]),
    "mcdlm-jsd-zero1": ("mcdlm-jsd", "zero1", EXACT | CLIP["mcdlm-jsd"]),
    "mcdlm-jsd-zero3": ("mcdlm-jsd", "zero3", EXACT | CLIP["mcdlm-jsd"]),
    "tied-zero3": ("mcdlm", "zero3", EXACT | TIED),
    "ucdlm-zero2": ("ucdlm", "zero2", EXACT),
    "duo-sharded": ("duo", "sharded", EXACT),
    "hard-copies": (
        "mcdlm-ppl",
        "zero2",
        EXACT | {"objective.late_from": 0.3, "objective.late_copies": 2},
    ),
    # Some of these rows have under two masked tokens, and the other rank's row has more.
    "compiled-each": (
        "loopmdm",
        "zero2",
        EXACT | EACH | {"engine.compile": True, "batch.micro": 1},
    ),
    "blocks-compiled": (
        "loopbd3lm",
        "zero2",
        EXACT | {"engine.compile": True, "batch.micro": 1, "model.shift_outputs": True},
    ),
    "blocks-zero3": ("mcdlm", "zero3", EXACT | {"objective.block_length": 3}),
    "gated-each": ("loopmdm", "zero2", GATED | EACH),
    "gated-sharded": ("loopmdm", "sharded", GATED),
    "muon-zero1": ("loopmdm", "zero1", MUON | {"loop.injection": True}),
    "muon-zero2": ("loopmdm", "zero2", MUON),
    "muon-zero3": ("loopmdm", "zero3", MUON),
    "muon-offload": ("loopmdm", "offload", MUON),
}
# The accepted keys that choose how gradients travel, each away from its default. Under stage 2,
# the first key of each would hide those of the others.
OTHER_ROUTES = [
    {"contiguous_gradients": False, "ignore_unused_parameters": False},
    {"reduce_scatter": False, "overlap_comm": True, "allgather_partitions": False},
    {
        "use_multi_rank_bucket_allreduce": False,
        "round_robin_gradients": True,
        "reduce_bucket_size": 500,
        "allgather_bucket_size": 500,
        "memory_efficient_linear": False,
    },
]
JOINED_ROUTES = [OTHER_ROUTES[0], OTHER_ROUTES[1] | OTHER_ROUTES[2]]
ROUTES = {
    f"route{number}-zero{stage}": {"zero_optimization": {"stage": stage, **keys}}
    for stage in (1, 2, 3)
    for number, keys in enumerate(OTHER_ROUTES if stage == 2 else JOINED_ROUTES)
} | {"param-offload": {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}}
# Stage 1 takes these routes with a summed gradient, and stage 2 with each micro-batch's.
PLAIN_CASES |= {name: ("loopmdm", name, EXACT | EACH | CLIP["loopmdm"]) for name in ROUTES}

# Large enough for ZeRO-3 to shard some tensors.
WIDE = BRIEF | {"model.width": 128, "model.mlp_width": 1024, "batch.micro": 2, "loop.max": 2}
TRAFFIC_CASES = [
    *(("loopmdm", config) for config in ("zero2", "zero3", "bf16-2", "fp32-sums")),
    ("mcdlm", "zero1"),
]
TRAFFIC_SETTINGS = {"bf16-2": WIDE | EACH}

# Step 2 of 5, where the runs stop, is in the middle of a distillation's first round.
NOISY = BRIEF | {"budget.steps": 5, "batch.micro": 2, "model.dropout": 0.2}
IN_TWO_ROUNDS = {"objective.rounds": 2}
PRECISIONS = ("zero1", "bf16-1", "bf16-2", "bf16-3", "fp32-sums")
WHOLE_CASES = {config: ("mcdlm-warm", config, NOISY | {"loop.max": 3}) for config in PRECISIONS}
# Each stage and precision, with each kind of state. One rank tries the other objectives.
RESUME_CASES = {
    "zero1": WHOLE_CASES["zero1"],
    "bf16-3": WHOLE_CASES["bf16-3"],
    "tuned": ("loopcdlm", "bf16-2", NOISY | EACH | {"preset": "tuned"}),
    "tuned-zero1": ("loopbd3lm", "bf16-1", NOISY | {"preset": "tuned"}),
    "teacher": ("dcd", "zero2", NOISY | IN_TWO_ROUNDS),
    "mask-noise": (
        "loopmdm",
        "zero3",
        NOISY | {"loop.mask_noise": True, "loop.counts": "lognormal_poisson"},
    ),
}
WHOLE_CASES |= RESUME_CASES
RESUMED_ALONE = ("ar", "duo", "mcdlm-ppl", "mcdlm-sdtt", "moons", "sdtt", "tinygsm", "ucdlm")
OWN = dict.fromkeys(("sdtt", "mcdlm-sdtt", "dcd"), IN_TWO_ROUNDS)
OWN |= {recipe: {"model.layers": 4} for recipe in shipped_names("recipe") if "tinygsm" in recipe}
OWN |= {"sudoku-deep": {"model.layers": 1}, "chains-deep": {"model.layers": 2}}
# Nearly all of this memory is the weights' state, as in a large model.
HEAVY = {
    "model.width": 192,
    "model.mlp_width": 512,
    "model.length": 4,
    "batch.size": 4,
    "batch.micro": 1,
    "budget.steps": 2,
    "validation.rows": 2,
    "validation.count": 1,
}
MEMORY_CASES = {
    "adamw": ("bf16-1", HEAVY),
    "muon": ("bf16-1", HEAVY | {"preset": "tuned"}),
    "float32": ("zero1", HEAVY | {"preset": "tuned"}),
}
SPIKE_CONFIGS = ("offload", "bf16-3")
AROUND_THE_SPIKE = CONSTANT | {"budget.steps": 34, "checkpoint.every_steps": 33, "model.layers": 2}
AROUND_THE_SPIKE |= BRIEF
CONFIGS = (
    ROUTES
    | {
        "fp32-sums": {
            "bf16": {"enabled": True},
            "communication_data_type": "fp32",
            "zero_optimization": {"stage": 2},
        },
        "offload": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
        # By default ZeRO-3 keeps tensors this small whole, and in one group.
        "sharded": {
            "zero_optimization": {
                "stage": 3,
                "stage3_param_persistence_threshold": 0,
                "stage3_max_reuse_distance": 0,
                "sub_group_size": 20000,
            }
        },
    }
    | {
        f"bf16-{n}": {"bf16": {"enabled": True}, "zero_optimization": {"stage": n}}
        for n in (1, 2, 3)
    }
)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, packed, padded, data_for):
    root = tmp_path_factory.mktemp("two-ranks")
    for name, content in CONFIGS.items():
        (root / f"{name}.json").write_text(json.dumps(content))

    def case(folder, recipe, config, settings, stop_after=None):
        path = root / f"{config}.json" if config in CONFIGS else config
        return scenario(root / folder, recipe, data_for(recipe, padded), settings, path, stop_after)

    scenarios = [case(name, *rest) for name, rest in PLAIN_CASES.items()]
    scenarios += [case(f"whole/{name}", *rest) for name, rest in WHOLE_CASES.items()]
    for name, rest in RESUME_CASES.items():
        scenarios.append(case(f"resumed/{name}", *rest, stop_after=2))
        scenarios.append(case(f"resumed/{name}", *rest))
    for recipe, config in TRAFFIC_CASES:
        settings = TRAFFIC_SETTINGS.get(config, WIDE)
        scenarios.append(case(f"sent/{recipe}-{config}", recipe, config, settings))
    for name, (config, settings) in MEMORY_CASES.items():
        file = root / f"{config}.json" if config in CONFIGS else config
        scenarios.append(scenario(root / "memory" / name, "mdlm", packed, settings, file))
    parent = {"continue_from": str(root / "short")}
    for name, steps, more in (("short", 4, {}), ("long", 8, {}), ("continued", 8, parent)):
        settings = CONSTANT | BRIEF | more | {"budget.steps": steps}
        scenarios.append(case(name, "loopcdlm", "zero2", settings))
    for config in SPIKE_CONFIGS:
        scenarios.append(case(f"spiked/{config}", "mdlm", config, SPIKED | AROUND_THE_SPIKE))
    lopsided = {"objective.kind": "tests.pretrain.training.scenarios:Lopsided"}
    scenarios.append(case("lopsided/once", "mdlm", "zero2", lopsided))
    scenarios.append(case("lopsided/each", "mdlm", "zero2", lopsided | EACH))
    run_on_ranks(2, scenarios, root)
    return root


@pytest.mark.parametrize("name", PLAIN_CASES)
def test_updates_match_plain_pytorch(runs, padded, name):
    recipe, _, settings = PLAIN_CASES[name]
    plan, folder = small_plan(recipe, padded, settings)[0], RunFolder(runs / name)
    networks, lines = train_in_plain_pytorch(plan)
    logged = [(line["loss"], line["grad_norm"]) for line in folder.metrics()]
    np.testing.assert_allclose(logged, lines, rtol=2e-4)
    assert len({line["loops"] for line in folder.metrics()}) > 1
    if "optimizer.clip" in settings:
        assert (
            min(lines, key=lambda x: x[1])[1]
            < settings["optimizer.clip"]
            < max(n for _, n in lines)
        )

    last = committed(folder.checkpoints)[0]
    checkpoint = Checkpoint(last, verified_index(last))
    start = initial_network(plan, torch.device("cpu")).weights()
    for part in ["weights", "ema", *["target"] * plan.recipe.objective.uses_target]:
        expected = networks[part].weights()
        stored = {key: checkpoint.tensor(part, key) for key in expected}
        torch.testing.assert_close(stored, expected, rtol=0, atol=1e-5)
        assert max((stored[key] - start[key]).abs().max() for key in start) > 1e-2
    saved = pretrain.load(folder.path).network.weights()
    torch.testing.assert_close(saved, networks["ema"].weights(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_some_of_muons_matrices_lay_on_both_ranks(runs, stage):
    held = [json.loads((runs / f"muon-zero{stage}/.held-{rank}").read_text()) for rank in (0, 1)]
    assert [name for name in {*held[0]} & {*held[1]} if name.endswith(MATRICES)]


def test_zero2_stops_where_the_ranks_gradients_arrive_in_different_orders(runs):
    stopped = RunFolder(runs / "lopsided/each")
    assert "different orders" in stopped.summary()["error"]
    assert not committed(stopped.checkpoints)
    assert RunFolder(runs / "lopsided/once").finished


def timeless(record):
    return {key: value for key, value in record.items() if "second" not in key and key != "time"}


def assert_resumed_exactly(whole, resumed):
    assert [path.name for path in committed(resumed.checkpoints)] == [
        "step-00000005",
        "step-00000002",
    ]
    tensors = file_contents(whole.path, "**/*.safetensors")
    assert len(tensors) > whole.summary()["ranks"]
    assert tensors.items() <= file_contents(resumed.path, "**/*.safetensors").items()
    assert list(map(timeless, whole.metrics())) == list(map(timeless, resumed.metrics()))
    assert timeless(whole.summary()) == timeless(resumed.summary())


@pytest.mark.parametrize("name", RESUME_CASES)
def test_a_resumed_run_is_bit_identical_with_dropout_on(runs, name):
    assert_resumed_exactly(RunFolder(runs / "whole" / name), RunFolder(runs / "resumed" / name))


def test_four_steps_continued_to_eight_are_eight_unbroken_ones(runs):
    assert_same_training(RunFolder(runs / "long"), RunFolder(runs / "continued"))


@pytest.mark.parametrize(("recipe", "config"), TRAFFIC_CASES)
def test_the_planned_traffic_is_what_a_rank_writes_to_its_sockets(runs, capsys, recipe, config):
    run = RunFolder(runs / "sent" / f"{recipe}-{config}")
    file = runs / f"{config}.json" if config in CONFIGS else config
    flags = ["--recipe", run.recipe_file, "--ds_config", file, "--set", "engine.device=cpu"]
    plan = output_of(capsys, "plan", *flags, "--gpus", 2, "--json")
    # Validation, which gathers the average, falls in the last step.
    counted = min(np.diff(json.loads((run.path / ".written").read_text())[1:]))
    assert plan["communication_bytes_per_step"] == pytest.approx(counted, rel=0.05)


@pytest.mark.parametrize("name", MEMORY_CASES)
def test_the_planned_memory_covers_a_steps_tensors_and_little_more(runs, packed, name):
    config, settings = MEMORY_CASES[name]
    file = runs / f"{config}.json" if config in CONFIGS else config
    plan, deepspeed = small_plan("mdlm", packed, settings, file, ranks=2)
    parts = estimate_memory(plan, deepspeed, split_batch(plan.recipe, 2), "cpu")
    measured = max(int((runs / f"memory/{name}/.peak-{rank}").read_text()) for rank in (0, 1))
    assert 0.97 < (sum(parts.values()) - parts["runtime"]) / measured < 1.2


def test_muon_in_bf16_under_zero1_follows_float32(runs):
    half, full = (RunFolder(runs / "memory" / name).metrics() for name in ("muon", "float32"))
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(*([line[key] for line in run] for run in (half, full)), 0.03)


@pytest.mark.parametrize("config", PRECISIONS[1:])
def test_bf16_stays_close_to_float32(runs, config):
    half, full = (RunFolder(runs / "whole" / name) for name in (config, "zero1"))
    assert half.summary()["precision"] == "bfloat16"
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose(
            *([line[key] for line in r.metrics()] for r in (half, full)), 0.03
        )


@pytest.mark.parametrize("recipe", shipped_names("recipe"))
@pytest.mark.usefixtures("no_gradient_check")
def test_on_one_rank_every_recipe_follows_its_plan_and_gives_a_model_that_samples(
    tmp_path, padded, data_for, recipe
):
    case = (recipe, data_for(recipe, padded), NOISY | OWN.get(recipe, {}))
    folder, resumed = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "resumed")
    run_scenarios([scenario(folder.path, *case)])
    if recipe in RESUMED_ALONE:
        run_scenarios([scenario(resumed.path, *case, stop_after=step) for step in (2, None)])
        assert_resumed_exactly(folder, resumed)
    plan = small_plan(*case)[0]
    logged = [(line["step"], line["loops"], line["flops"]) for line in folder.metrics()]
    assert logged == [(step.number, step.loops, step.flops) for step in plan.steps()]
    prompt = "1+2" if plan.corpus.layout == "prompted" else ""
    (sample,) = pretrain.load(folder.path).generate(prompt=prompt, steps=4)
    assert len(sample.ids) == plan.network.length
    assert plan.network.mask_id not in sample.ids


@pytest.mark.parametrize("config", SPIKE_CONFIGS)
def test_a_spike_changes_no_weight_moment_or_average(runs, config):
    run = RunFolder(runs / "spiked" / config)
    after, before = (verified_index(each) for each in committed(run.checkpoints))
    assert (before.ledger.step, after.ledger.step, after.ledger.updates) == (33, 34, 33)
    assert after.weights_sha256 == before.weights_sha256
