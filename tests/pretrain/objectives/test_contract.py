"""What the objective of every shipped recipe must satisfy. A new one is tested here by existing."""

import numpy as np
import pytest
import torch

from pretrain.objectives.interface import Denoiser, Moment
from pretrain.recipe.precedence import shipped_names
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training.tools.contract import counted_flops
from tests import oracle
from tests.examples import assert_fused_is_dense, example_of, networks
from tests.support import small_plan


def distinct_recipes():
    """Recipes with equal objectives and sizes differ only in their loops, so the deepest serves."""
    recipes = {name: resolve(RunFlags(name))[0] for name in shipped_names("recipe")}
    by_depth = sorted(recipes, key=lambda name: (recipes[name].loop.max, recipes[name].loop.norm))
    return sorted({(recipes[n].objective, recipes[n].size): n for n in by_depth}.values())


pytestmark = pytest.mark.parametrize("recipe", distinct_recipes())


@pytest.mark.parametrize(
    ("layout", "progress"), [("packed", 0.1), ("padded", 0.4), ("prompted", 0.9)]
)
def test_fused_loss_is_the_dense_formula(recipe, layout, progress, data_for, request):
    data = data_for(recipe, request.getfixturevalue(layout))
    assert_fused_is_dense(
        small_plan(recipe, data, {"model.time_conditioning": not recipe.startswith("ar")})[0],
        progress,
    )


def test_micro_batches_add_up_to_the_global_batch(recipe, padded, data_for):
    plan, _ = small_plan(recipe, data_for(recipe, padded))
    denoisers = [Denoiser(network, 1) for network in networks(plan)]
    losses = [
        example_of(plan, Moment(0.5, 0.5), rows)[1].loss(*denoisers).by_row
        for rows in [np.arange(8), *np.arange(8)[:, None]]
    ]
    torch.testing.assert_close(torch.cat(losses[1:]), losses[0])


@pytest.mark.parametrize(("loops", "block"), [(1, "swiglu"), (3, "dit")])
def test_ledger_agrees_with_torchs_flop_counter(recipe, loops, block, packed, data_for):
    shape = {"model.width": 24, "model.length": 29, "model.block": block, "loop.max": 5}
    shape["model.layers"] = 3
    plan, _ = small_plan(recipe, data_for(recipe, packed), shape)
    moment, (network, target) = Moment(0.9 if recipe == "ar-draft" else 0.5, 0.5), networks(plan)
    batch, example = example_of(plan, moment)
    objective, accountant = plan.recipe.objective, plan.accountant
    passes = objective.passes(8, moment)

    dense = counted_flops(
        lambda: oracle.dense_loss(objective, batch, example, moment, network, target, loops),
        network,
        target,
    )
    if plan.network.pattern.kind == "blocks":
        # Each half is charged L keys. The noisy half computes 2L, and the last clean one none.
        executions = plan.network.layers + (loops - 1) * plan.network.loop_layers
        dense -= passes.forwards * (executions - 1) * 4 * 29**2 * 24
    dense -= 3 * passes.doubled * plan.network.executions(loops) * 4 * 29**2 * 24
    assert accountant.charged(passes, loops) == pytest.approx(dense, rel=0.01)

    fused = counted_flops(
        lambda: example.loss(Denoiser(network, loops), Denoiser(target, loops)).total,
        network,
        target,
    )
    executed = accountant.executed(passes, loops, example.projected.forwards)
    assert executed == pytest.approx(fused, rel=0.01)
