"""What every shipped recipe must satisfy. A new one is tested here by existing."""

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pretrain.batches import Rows
from pretrain.draws import Draws
from pretrain.objectives.interface import Denoiser, Moment
from pretrain.recipe.layers import preset_names
from tests import oracle
from tests.support import small_plan

pytestmark = pytest.mark.parametrize("recipe", preset_names("recipe"))


def example_of(plan, moment, rows=None):
    size = plan.recipe.batch.size
    rows = np.arange(size) if rows is None else rows
    batch = Rows(plan.corpus, "train", 0).read(rows)
    return batch, plan.recipe.objective.example(batch, Draws(0, 1, rows, size), moment)


def networks(plan):
    target = oracle.random_network(plan.network, seed=1).requires_grad_(False)
    return oracle.random_network(plan.network), target


@pytest.mark.parametrize("layout", ["packed", "padded", "prompted"])
@pytest.mark.parametrize("progress", [0.1, 0.9])
def test_fused_loss_is_the_dense_formula(recipe, layout, progress, request):
    plan, _ = small_plan(
        recipe, request.getfixturevalue(layout), {"model.time_conditioning": recipe != "ar"}
    )
    moment, (network, target) = Moment(progress, 0.5), networks(plan)
    batch, example = example_of(plan, moment)
    fused = example.loss(Denoiser(network, 2), Denoiser(target, 2)).total
    dense = oracle.dense_loss(plan.recipe.objective, batch, example, moment, network, target, 2)
    # The oracle recovers t from the float32 sigma.
    torch.testing.assert_close(fused, dense, rtol=1e-5, atol=0)
    leaves = list(network.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(fused, leaves), torch.autograd.grad(dense, leaves), rtol=1e-4, atol=1e-4
    )


def test_micro_batches_add_up_to_the_global_batch(recipe, padded):
    plan, _ = small_plan(recipe, padded)
    denoisers = [Denoiser(network, 1) for network in networks(plan)]
    losses = [
        example_of(plan, Moment(0.5, 0.5), rows)[1].loss(*denoisers).by_row
        for rows in [np.arange(8), *np.arange(8)[:, None]]
    ]
    torch.testing.assert_close(torch.cat(losses[1:]), losses[0])


def counted_flops(action):
    """torch's own count. The conditioning layers, which are not charged, are under 1% of it."""
    in_place = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with (
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False, custom_mapping=in_place) as counter,
    ):
        action().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("loops", [1, 2, 5])
@pytest.mark.parametrize("block", ["dit", "swiglu"])
def test_ledger_agrees_with_torchs_flop_counter(recipe, loops, block, packed):
    shape = {"model.width": 32, "model.length": 64, "model.block": block, "loop.max": 5}
    plan, _ = small_plan(recipe, packed, shape)
    moment, (network, target) = Moment(0.5, 0.5), networks(plan)
    batch, example = example_of(plan, moment)
    objective, accountant = plan.recipe.objective, plan.accountant
    passes = objective.passes(8, moment)

    dense = counted_flops(
        lambda: oracle.dense_loss(objective, batch, example, moment, network, target, loops)
    )
    assert accountant.charged(passes, loops) == pytest.approx(dense, rel=0.01)

    fused = counted_flops(
        lambda: example.loss(Denoiser(network, loops), Denoiser(target, loops)).total
    )
    executed = accountant.executed(passes, loops, example.projected.forwards)
    assert executed == pytest.approx(fused, rel=0.01)
    assert executed < accountant.charged(passes, loops)
