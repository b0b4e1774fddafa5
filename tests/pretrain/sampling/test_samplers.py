import itertools

import numpy as np
import pytest
import torch

from pretrain.draws import Draws
from pretrain.objectives.interface import Inputs
from pretrain.sampling.ancestral import sample_ancestral
from pretrain.sampling.canvas import Canvas, draw_tokens
from pretrain.sampling.left_to_right import sample_left_to_right
from tests import oracle


def blank(count, length, given=0):
    free = np.tile(np.arange(length) >= given, (count, 1))
    return Canvas(np.zeros((count, length), np.int64), free), Draws(0, 0, np.arange(count), count)


def assert_frequencies(rows, chances):
    for outcome, chance in chances.items():
        error = 4 * np.sqrt(chance * (1 - chance) / len(rows)) + 1e-4
        assert (rows == outcome).all(1).mean() == pytest.approx(chance, abs=error)


def f(network, ids):
    return oracle.probabilities(network, Inputs(torch.tensor([ids]), None, None), 2)[0].detach()


def test_reveal_first_sampling_has_the_law_of_the_ancestral_chain():
    network = oracle.random_network(vocab=3, mask_id=2, seed=3)
    network.output.weight.data *= 4
    chances, times = {(2, 2): 1.0}, np.linspace(1, 1e-5, 4)
    for t, s in itertools.pairwise(times):
        after = dict.fromkeys(itertools.product(range(3), repeat=2), 0.0)
        for xt, chance in chances.items():
            step = f(network, xt) * (1 - s / t)
            step[:, 2] = s / t
            for xs in after:
                moves = [step[i, xs[i]].item() if xt[i] == 2 else xs[i] == xt[i] for i in (0, 1)]
                after[xs] += chance * moves[0] * moves[1]
        chances = after
    filled = sample_ancestral(network, *blank(40_000, 2), steps=3, loops=2, temperature=1.0)
    assert_frequencies(filled.ids, chances)
    assert set(filled.calls) == {1, 2}
    assert filled.calls.mean() == pytest.approx(2 - 1 / 3, abs=0.01)


def test_left_to_right_sampling_has_the_law_of_the_chain_rule():
    network = oracle.random_network(vocab=4, mask_id=3, causal=True)
    chances = {
        (0, a, b): (f(network, [0])[0, a] * f(network, [0, a])[1, b]).item()
        for a, b in itertools.product(range(4), repeat=2)
    }
    filled = sample_left_to_right(network, *blank(20_000, 3, given=1), loops=2, temperature=1.0)
    assert_frequencies(filled.ids, chances)


@pytest.mark.parametrize("temperature", [0.0, 0.5, 1.0, 1e9])
def test_temperature_scales_the_logits_and_never_yields_the_mask(temperature):
    head, states = oracle.random_network().output, torch.ones(5000, 8).double()
    with torch.no_grad():
        tokens = draw_tokens(head, states, (np.arange(5000) + 0.5) / 5000, temperature)
        expected = (head.logits(states[0])[:10] / max(temperature, 1e-9)).softmax(0)
    np.testing.assert_allclose(np.bincount(tokens, minlength=11) / 5000, [*expected, 0], atol=3e-4)


def test_a_token_rarer_than_float32_resolves_can_be_drawn():
    head = oracle.random_network(vocab=3, mask_id=2).output.float().requires_grad_(False)
    head.bias.data = torch.tensor([0.0, -25.0, 0.0])
    tokens = draw_tokens(head, torch.zeros(2, 8), np.array([1 - 1e-10, 1 - 1e-12]), 1.0)
    assert tokens.tolist() == [0, 1]
