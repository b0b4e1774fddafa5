"""Block diffusion's loss and bound, against MDLM, an enumeration and the chain rule."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from data_pipeline import UserError
from pretrain.draws import Draws
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs
from pretrain.objectives.interface import Denoiser, Moment
from pretrain.training.plugin_checks import check_hidden_tokens, check_known_values
from tests import oracle
from tests.examples import assert_fused_is_dense, batch_of, objective_of
from tests.support import small_plan


def network_of(size, **shape):
    return oracle.random_network(pattern=Pattern("blocks", size), vocab=3, mask_id=2, **shape)


def nlls(objective, network, batch):
    rows = np.arange(len(batch.x0))
    example = objective.likelihood_example(batch, Draws(0, 1, rows, len(rows)))
    return example.loss(Denoiser(network, 2)).by_row.detach().numpy()


@pytest.mark.parametrize("shape", [{}, {"shift_outputs": True}, {"time_conditioning": True}])
def test_a_block_as_long_as_the_row_is_mdlm(shape):
    batch = batch_of(np.random.default_rng(0).integers(2, size=(8, 6)), vocab=3)
    pairs = [
        (objective_of("mdlm"), oracle.random_network(vocab=3, mask_id=2, **shape)),
        (objective_of("bd3lm", "block_length=6"), network_of(6, **shape)),
    ]
    draws, moment = Draws(0, 1, np.arange(8), 8), Moment(0.5, 0.5)
    losses = [o.example(batch, draws, moment).loss(Denoiser(n, 2)).total for o, n in pairs]
    torch.testing.assert_close(*losses)
    np.testing.assert_allclose(*(nlls(objective, network, batch) for objective, network in pairs))


@pytest.mark.parametrize("shape", [{}, {"shift_outputs": True}, {"document_edge": 0}])
def test_blocks_of_one_give_a_likelihood_that_sums_to_one(shape):
    batch = batch_of(list(itertools.product(range(2), repeat=5)), vocab=3)
    found = nlls(objective_of("bd3lm", "block_length=1"), network_of(1, **shape), batch)
    assert np.exp(-found).sum() == pytest.approx(1)


def test_padded_rows_of_every_length_share_one_unit_of_probability():
    """The token 0 is EOS, and 1 the only other. The longest row is cut before its EOS."""
    x0 = np.tri(5, 4, -1, dtype=int)
    attended = np.tri(5, 4, dtype=bool)
    batch = replace(batch_of(x0, vocab=3), attended=attended, corruptible=attended)
    found = nlls(objective_of("bd3lm", "block_length=1"), network_of(1), batch)
    assert np.exp(-found).sum() == pytest.approx(1)
    in_pairs = objective_of("bd3lm", "block_length=2").in_blocks(batch)
    assert in_pairs.corruptible.sum(1).tolist() == [2, 2, 4, 4, 4]


def test_the_bound_and_the_loss_are_the_mean_over_every_order_within_the_blocks():
    network, x0 = network_of(3), [0, 1, 1, 0, 1]
    network.output.weight.data *= 3
    expected = 0.0
    for block in (range(3), range(3, 5)):
        orders = list(itertools.permutations(block))
        for order, step in itertools.product(orders, range(len(block))):
            row = [2 if place in order[step:] else x0[place] for place in range(block.stop)]
            f = oracle.probabilities(network, Inputs(torch.tensor([row]), None, None), 2)
            expected -= f[0, order[step], x0[order[step]]].log().item() / len(orders)
    objective, batch = objective_of("bd3lm", "block_length=3"), batch_of([x0] * 4000, vocab=3)
    assert nlls(objective, network, batch).mean() == pytest.approx(expected, rel=0.02)
    draws = Draws(0, 1, np.arange(4000), 4000)
    loss = objective.example(batch, draws, Moment(0, 0)).loss(Denoiser(network, 2)).total
    assert loss.item() / 4000 == pytest.approx(expected, rel=0.08)
    masks = objective.likelihood_example(batch, draws).inputs.ids == 2
    assert all(block.any(1).all() for block in masks.split(3, dim=1))


@pytest.mark.parametrize("size", [2, 6])
def test_the_checks_of_a_plugins_likelihood_take_blocks(size):
    objective = objective_of("bd3lm", f"block_length={size}")
    assert "1.00 and 1.00 times" in check_known_values(objective)
    assert "no token" in check_hidden_tokens(objective)


@pytest.mark.parametrize("layout", ["packed", "prompted"])
def test_cdlms_loss_works_on_blocks(layout, request):
    plan, _ = small_plan("loopcdlm", request.getfixturevalue(layout), {"objective.block_length": 4})
    assert plan.network.pattern.kind == "blocks"
    assert_fused_is_dense(plan, 0.5)


@pytest.mark.parametrize(
    ("recipe", "data", "settings", "message"),
    [
        ("udlm", "packed", {"objective.block_length": 4}, "objective.block_length"),
        ("sdtt", "packed", {"objective.block_length": 4}, "SDTT distils whole rows"),
        ("loopbd3lm", "packed", {"loop.mask_noise": True}, "loop.mask_noise cannot go with"),
        ("bd3lm", "packed", {"objective.masking": "exact_count"}, "mask whole rows"),
        ("bd3lm", "packed", {"objective.block_length": 17}, "over model.length"),
        ("bd3lm", "sudoku", {}, "a block model cannot see"),
        ("mdlm", "padded", {"data.within_documents": True}, "for packed rows"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(recipe, data, settings, message, request):
    with pytest.raises(UserError, match=message):
        small_plan(recipe, request.getfixturevalue(data), settings)
