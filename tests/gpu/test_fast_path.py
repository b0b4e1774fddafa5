"""The GPU's path (bf16, a padded vocabulary, compiled blocks and losses) against the oracle.

Each test also runs on the CPU, with a compiler backend that traces and builds nothing. These tests
use no fixture from outside this file, so that they run on a node with only the trainer's packages.
"""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

from pretrain.data.batches import SyntheticRows
from pretrain.draws import Draws
from pretrain.losses.fused import Term, add_product
from pretrain.network.inputs import to_device
from pretrain.objectives.interface import Denoiser, Moment
from pretrain.planning.plan import make_plan
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.sampling.process import PartialRows, Process
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.step.feed import Feed
from pretrain.training.step.gradient_check import Setup, gradient_problem
from pretrain.training.step.learner import Learner
from tests import oracle

pytestmark = pytest.mark.slow

SHAPE = ["model.vocab=301", "model.length=32", "model.width=64", "model.heads=2", "batch.size=8"]
ROWS = SyntheticRows(301, 32)
# About 4,096 masked positions a micro-batch: where inductor has guards on their number.
WIDE = ["model.width=1280", "model.heads=20", "batch.size=512", "batch.micro=256"]
_NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, _NEEDS_GPU])])
def device(request):
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend="aot_eager" if request.param == "cpu" else None):
        yield torch.device(request.param)


def planned(recipe, *settings, config="zero2"):
    flags = RunFlags(recipe, ds_config=config, assignments=[*SHAPE, "budget.steps=12", *settings])
    resolved, deepspeed = resolve(flags)
    return make_plan(resolved, needs_data=False), deepspeed.variants(resolved)[0]


def networks(plan):
    """Weights that bf16 holds exactly, so that only the arithmetic differs."""
    made = [oracle.random_network(plan.network, seed).bfloat16().float() for seed in (0, 1)]
    for parameter in (p for network in made for p in network.parameters()):
        parameter.data /= 4
    return made[0], made[1].requires_grad_(False).eval()


def distance(found, expected):
    found, expected = (
        torch.cat([x.cpu().float().flatten() for x in xs]) for xs in (found, expected)
    )
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("loopcdlm", []),
        ("loopbd3lm", ["data.within_documents=true"]),
        ("udlm", []),
        ("ucdlm", ["objective.divergence=reverse_kl", "objective.anchor=reverse_kl"]),
        ("ar", ["model.block=swiglu", "model.tie_embeddings=true"]),
    ],
)
def test_compiled_bf16_matches_the_float32_oracle(device, recipe, settings):
    plan, moment, rows = planned(recipe, *settings)[0], Moment(0.5, 0.5), np.arange(8)
    objective, batch, (network, target) = plan.recipe.objective, ROWS.read(rows), networks(plan)
    example = objective.example(batch, Draws(0, 1, rows, 8), moment)
    dense = oracle.dense_loss(objective, batch, example, moment, network, target, 2)
    expected = torch.autograd.grad(dense, list(network.parameters()))

    fast = [copy.deepcopy(each).to(device, torch.bfloat16) for each in (network, target)]
    for each in fast:
        each.compile_passes()
    fused = to_device(example, device).loss(*(Denoiser(each, 2) for each in fast)).total
    assert fused.item() == pytest.approx(dense.item(), rel=5e-3)
    assert distance(torch.autograd.grad(fused, list(fast[0].parameters())), expected) < 0.03
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]


@pytest.mark.parametrize(
    ("recipe", "config", "settings"),
    [
        ("loopcdlm", "zero2", ["engine.reduce_once=false"]),
        ("loopmdm", "zero2", ["engine.activation_checkpointing=true"]),
        ("loopmdm", "zero1", ["preset=tuned"]),
        ("loopmdm", "zero3", []),
        ("loopmdm", "zero2", WIDE),
    ],
)
def test_a_compiled_run_never_recompiles_and_follows_the_eager_one(
    device, recipe, config, settings
):
    if device.type == "cpu" and (torch.cuda.is_available() or settings is WIDE):
        pytest.skip("this case is for the GPU")
    losses = {}
    with process_group(Place(), timeout_minutes=5) as ranks:
        for compiled in ("false", "true"):
            own = [f"engine.compile={compiled}", "batch.micro=4", *settings]
            plan, deepspeed = planned(recipe, *own, config=config)
            split = split_batch(plan.recipe, 1)
            learner, feed = (
                Learner(plan, deepspeed, split, ranks),
                Feed(plan.recipe, ROWS, split, 0),
            )
            works, losses[compiled] = list(map(feed.work, plan.steps())), []
            for work in works:
                with torch._dynamo.config.patch(error_on_recompile=work.step.number > 1):
                    update = learner.learn(work.examples, work.step, work.tokens, 1e-3)
                losses[compiled].append(update.loss_sum)
            linear = torch.nn.functional.linear
            learner.close()
    assert len({work.step.loops for work in works}) > 2
    assert len({work.projections for work in works}) > 6
    assert counters["stats"]["unique_graphs"] > 0
    assert not counters["graph_break"]
    assert linear is torch._C._nn.linear
    assert losses["true"] == pytest.approx(
        losses["false"], rel=1e-5 if device.type == "cpu" else 0.01
    )


def test_a_compiled_student_takes_the_padding_that_its_teacher_saw(device):
    plan, rows = planned("sdtt", "objective.rounds=2", "model.layers=2")[0], np.arange(8)
    attended = np.tile(np.arange(32) < 28, (8, 1))
    batch = replace(ROWS.read(rows), attended=attended, corruptible=attended)
    example = plan.recipe.objective.example(batch, Draws(0, 1, rows, 8), Moment(0.1, 0.5))
    pair = [Denoiser(each.to(device), 1) for each in networks(plan)]
    eager = to_device(example, device).loss(*pair).total.item()
    for each in pair:
        each.network.compile_passes()
    assert to_device(example, device).loss(*pair).total.item() == pytest.approx(eager, rel=1e-3)


@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_the_compiled_shortcuts_pass_their_trial(device, preset):
    network = planned("loopmdm", f"preset={preset}")[0].network
    fastest = Setup(shortcuts=True, compiled=True, attention="default")
    assert gradient_problem(fastest, network, torch.bfloat16, device) is None
    assert not counters["graph_break"]


@pytest.mark.gpu
@_NEEDS_GPU
def test_a_gpu_adds_a_bf16_product_to_a_float32_sum_without_rounding_it():
    total = torch.zeros(64, 512, device="cuda")
    left = torch.ones(64, 257, device="cuda", dtype=torch.bfloat16)
    add_product(total, left, left.new_ones(257, 512))
    # A product that passed through bf16 would be rounded to 256.
    assert total.unique().tolist() == [257]


def test_tensors_in_containers_go_to_the_device():
    term = Term(torch.zeros(1), torch.zeros(1), loss=None)
    moved = to_device({"parts": [(term, 3)]}, torch.device("meta"))
    ((term, number),) = moved["parts"]
    assert (term.weights.device.type, number) == ("meta", 3)


@pytest.mark.gpu
@_NEEDS_GPU
@pytest.mark.parametrize("recipe", ["loopmdm", "udlm", "ar"])
def test_a_gpu_samples_what_a_cpu_does(recipe, caplog):
    plan, batch, samples = planned(recipe)[0], ROWS.read(np.arange(4)), []
    noise, network = plan.recipe.objective.noise_kind, oracle.random_network(plan.network).eval()
    settings = replace(noise.sampling(32, plan.recipe.loop.max), steps=8)
    for device in ("cpu", "cuda"):
        partial_rows, draws = PartialRows(batch.x0, ~batch.frame), Draws(0, 0, np.arange(4), 4)
        process = Process(network.to(device), partial_rows, draws, settings)
        noise.fill(process)
        samples.append(process.x)
    np.testing.assert_array_equal(*samples)
    assert "cannot be replayed" not in caplog.text
