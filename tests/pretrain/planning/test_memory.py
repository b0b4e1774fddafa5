import pytest
import torch

from pretrain.network.inputs import Inputs
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.memory import activation_bytes, estimate_memory, loop_bytes
from pretrain.planning.plan import make_plan
from pretrain.planning.step_layout import expected_layout, usable_memory
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import RunFlags, resolve
from tests.support import small_plan


def saved_bytes(network, loops):
    storages = {}

    def note(tensor):
        if not isinstance(tensor._base if tensor._base is not None else tensor, torch.nn.Parameter):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        hidden = network(
            Inputs(torch.zeros(4, 64, dtype=torch.int64), sigma=torch.ones(4)), loops=loops
        )
    assert hidden.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("recipe", "block"), [("loopmdm", "dit"), ("loopmdm", "swiglu"), ("ar", "dit"), ("udlm", "dit")]
)
def test_the_activation_estimate_is_what_autograd_saves(packed, recipe, block, precision):
    settings = {"model.width": 96, "model.block": block, "model.dropout": 0.1, "loop.max": 2}
    plan, _ = small_plan(recipe, packed, settings)
    network = LoopedTransformer(plan.network).to(getattr(torch, precision))
    per_token = (saved_bytes(network, 2) - saved_bytes(network, 1)) / (4 * 64)
    estimate = activation_bytes(plan, precision, "cpu") + loop_bytes(plan)
    assert estimate == pytest.approx(per_token, rel=0.05)


def gigabytes(size, config="zero2", ranks=None, *settings):
    recipe, deepspeed = resolve(
        RunFlags(size=size, ds_config=config, assignments=["budget.steps=1", *settings])
    )
    split = split_batch(recipe, ranks or recipe.engine.gpus)
    return (
        sum(estimate_memory(make_plan(recipe, needs_data=False), deepspeed, split).values()) / 1e9
    )


@pytest.mark.parametrize("size", ["30m", "50m", "80m", "170m", "320m", "640m", "1b", "3b"])
def test_each_size_fits_on_80_gb_gpus_under_zero1(size):
    recipe, deepspeed = resolve(
        RunFlags(size=size, ds_config="auto", assignments=["budget.steps=1"])
    )
    plan = make_plan(recipe, needs_data=False)
    layout = expected_layout(plan, deepspeed, recipe.engine.gpus, "cuda", usable_memory("cuda"))
    assert layout.deepspeed.stage == 1


@pytest.mark.parametrize(
    ("size", "settings", "measured"),
    [
        ("170m", ["loop.max=1", "batch.size=128", "batch.micro=32"], 17.6),
        ("1b", ["batch.size=32", "batch.micro=4"], 49.5),
    ],
)
def test_the_estimate_covers_the_peaks_that_an_h100_measured(size, settings, measured):
    """They are those of docs/performance.md. The estimate adds the CUDA context to the tensors."""
    assert measured < gigabytes(size, "zero1", 1, *settings) < 1.4 * measured


def test_memory_falls_with_the_stage_the_ranks_and_recomputation():
    by_stage = [gigabytes("1b", f"zero{stage}", 32, "batch.micro=1") for stage in (1, 2, 3)]
    assert by_stage[0] > by_stage[1] > by_stage[2] - 0.1
    assert gigabytes("1b", "zero2", 4) > gigabytes("1b", "zero2", 32)
    assert (
        gigabytes("1b", "zero2", 32, "engine.activation_checkpointing=true") < gigabytes("1b") / 2
    )
