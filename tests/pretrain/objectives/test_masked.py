import itertools
import math

import numpy as np
import pytest
import torch

from pretrain.draws import Draws
from pretrain.network.inputs import Inputs
from pretrain.noise import schedule
from pretrain.objectives.consistency import MaskedConsistency
from pretrain.objectives.interface import Denoiser, Moment
from pretrain.objectives.masked_diffusion import MaskedDiffusion, nelbo
from tests import oracle
from tests.examples import batch_of
from tests.support import GOLDEN

MDLM = MaskedDiffusion(kind="masked_diffusion")
START = Moment(0.0, 0.5)


def draws_for(batch, step=1):
    return Draws(0, step, np.arange(len(batch.x0)), len(batch.x0))


@pytest.mark.parametrize("padding", [False, True])
def test_mdlm_loss_matches_the_reference_code(padding):
    given, expected = GOLDEN["mdlm_nelbo"]["inputs"], GOLDEN["mdlm_nelbo"]["outputs"]
    valid = np.array(given["valid_with_padding"], bool) | (not padding)
    mask, t = (np.array(given["xt"]) == given["mask_id"]) & valid, np.array(given["t"])
    example = nelbo(batch_of(given["x0"], vocab=7), mask, t)

    head = oracle.random_network(vocab=7, mask_id=6, block="swiglu").output
    head.weight.data = torch.eye(7).double()

    class FixedLogits:
        output = head

        def output_length(self, inputs):
            return inputs.ids.shape[1]

        def __call__(self, ids, *, output_positions, **_):
            return torch.tensor(given["logits"], dtype=torch.float64).flatten(0, 1)[
                output_positions
            ]

    loss = example.loss(Denoiser(FixedLogits(), 1))
    name = "loss_with_padding" if padding else "loss_all_valid"
    assert loss.total.item() / valid.sum() == pytest.approx(expected[name], rel=1e-9)
    np.testing.assert_allclose(loss.by_row, (np.array(expected["per_token"]) * valid).sum(1), 1e-9)
    np.testing.assert_allclose(schedule.sigma(t), expected["sigma"], 1e-9)


def test_cdlm_with_only_cross_entropy_anchors_is_mdlm():
    batch, network = batch_of(np.arange(96).reshape(8, 12) % 10), oracle.random_network()
    cdlm = MaskedConsistency(kind="masked_consistency", kappa=1.0, anchor="cross_entropy")
    results = []
    for objective in (MDLM, cdlm):
        example = objective.example(batch, draws_for(batch), START)
        total = example.loss(Denoiser(network, 2), Denoiser(network, 2)).total
        results.append((total, torch.autograd.grad(total, list(network.parameters()))))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert cdlm.passes(8, Moment(0.0, 0.999)) == MDLM.passes(8, START)


def test_times_are_stratified_and_set_the_masking_rate():
    batch = batch_of(np.zeros((10, 20_000), int))
    inputs = MDLM.example(batch, draws_for(batch), START).inputs
    t = oracle.time_of(inputs).numpy()
    assert np.floor((t - 0.001) / 0.999 * 10).tolist() == list(range(10))
    np.testing.assert_allclose((inputs.ids == 10).double().mean(1), 0.999 * t, atol=0.015)


def test_cdlm_pairs_follow_the_exact_bridge():
    batch = batch_of(np.zeros((200, 5000), int))
    cdlm = MaskedConsistency(kind="masked_consistency", anchor_rows="split")
    example = cdlm.example(batch, draws_for(batch), START)
    assert len(example.xs.ids) == 120
    t, s = oracle.time_of(example.xt)[80:].numpy(), oracle.time_of(example.xs).numpy()
    assert 1 / 8 < (t - s).min() < 0.16 < 0.59 < (t - s).max() < 5 / 8
    assert np.floor(s / (1 - (t - s)) * 120).tolist() == list(range(120))
    at_t, at_s = (example.xt.ids[80:] == 10).numpy(), (example.xs.ids == 10).numpy()
    assert not (at_s & ~at_t).any()
    np.testing.assert_allclose(at_s.mean(1), 0.999 * s, atol=0.03)


def test_the_mean_number_of_anchors_is_exact():
    cdlm = MaskedConsistency(kind="masked_consistency", anchor_rows="split")
    coins = (np.arange(1000) + 0.5) / 1000
    assert np.mean([cdlm.anchors(7, Moment(0.0, coin)) for coin in coins]) == pytest.approx(2.8)


@pytest.mark.parametrize("timed", [False, True])
def test_the_validation_estimate_is_the_bound_found_by_enumeration(timed):
    network, x0 = oracle.random_network(time_conditioning=timed), torch.tensor([3, 1, 4])
    rate = (torch.arange(400).double() + 0.5) / 400
    sigma, bound = -torch.log1p(-rate.clamp(max=0.999)), 0.0
    with torch.no_grad():
        for mask in map(torch.tensor, itertools.product([False, True], repeat=3)):
            inputs = Inputs(torch.where(mask, 10, x0).expand(400, 3), None, sigma)
            losses = (
                -oracle.probabilities(network, inputs, 1)[:, range(3), x0].log() @ mask.double()
            )
            chance = rate ** mask.sum() * (1 - rate) ** (~mask).sum()
            bound += (chance * losses / rate).mean().item()
        batch = batch_of(np.tile(x0.numpy(), (30_000, 1)))
        rows = MDLM.likelihood_example(batch, draws_for(batch)).loss(Denoiser(network, 1)).by_row
    assert abs(rows.mean() - bound) < 3 * rows.std() / math.sqrt(30_000) < 0.01 * bound
