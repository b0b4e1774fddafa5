import itertools

import numpy as np
import pytest
import torch

from data_pipeline import UserError
from pretrain.draws import Draws
from pretrain.network.inputs import Inputs
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.process import PartialRows, Process
from pretrain.sampling.tokens import distribution, draw_in_float32, draw_tokens
from tests import oracle
from tests.exact import ExactDenoiser


def sample(network, noise, rows, length=2, given=0, posterior=False, watch=None, **settings):
    rows = np.arange(rows) if isinstance(rows, int) else rows
    partial_rows = PartialRows(
        np.zeros((len(rows), length), np.int64), np.tile(np.arange(length) >= given, (len(rows), 1))
    )
    process = Process(
        network,
        partial_rows,
        Draws(0, 0, rows, len(rows)),
        noise_kind(noise).sampling(length, 2, **settings),
        watch=watch,
    )
    noise_kind(noise, predicts_posterior=posterior).fill(process)
    return process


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
    done = sample(network, "masked", 40_000, steps=3)
    assert_frequencies(done.x, chances)
    assert done.calls.mean() == pytest.approx(2 - 1 / 3, abs=0.01)


def test_left_to_right_sampling_has_the_law_of_the_chain_rule():
    network = oracle.random_network(vocab=4, mask_id=3, causal=True)
    chances = {
        (0, a, b): (f(network, [0])[0, a] * f(network, [0, a])[1, b]).item()
        for a, b in itertools.product(range(4), repeat=2)
    }
    assert_frequencies(sample(network, "none", 20_000, length=3, given=1).x, chances)


@pytest.mark.parametrize(("precision", "rows"), [("float64", 30_000), ("float32", 1500)])
@pytest.mark.parametrize(
    ("noise", "posterior"), [("masked", False), ("uniform", False), ("uniform", True)]
)
def test_an_exact_denoiser_reproduces_a_factorised_distribution(noise, posterior, precision, rows):
    joint = np.outer([0.6, 0.3, 0.1], [0.05, 0.15, 0.8])
    network = ExactDenoiser(joint, noise, posterior=posterior)
    done = sample(network, noise, rows, posterior=posterior, steps=3, precision=precision)
    assert_frequencies(done.x, dict(np.ndenumerate(joint)))


@pytest.mark.parametrize("steps", [1, 2, 8])
def test_aa_or_bb_mismatches_at_the_rate_of_one_in_2t(steps):
    x = sample(ExactDenoiser(np.eye(2) / 2), "masked", 40_000, steps=steps).x
    assert_frequencies(x[:, :1] != x[:, 1:], {(True,): 1 / (2 * steps)})


def test_the_greedy_tail_takes_the_argmax_in_its_last_call():
    joint = np.outer([0.6, 0.4], [0.3, 0.7])
    for posterior, calls in ((False, 2), (True, 1)):
        network = ExactDenoiser(joint, "uniform", posterior=posterior)
        done = sample(network, "uniform", 50, posterior=posterior, sampler="greedy", steps=1)
        assert (done.x == [0, 1]).all()
        assert set(done.calls) == {calls}


@pytest.mark.parametrize(
    ("settings", "trace"),
    [
        ({"sampler": "top-k", "top_k": 1}, [[2, 2, 1], [0, 2, 1], [0, 1, 1]]),
        ({"sampler": "top-k"}, [[0, 2, 1], [0, 1, 1]]),
        ({"sampler": "left-to-right"}, [[0, 2, 2], [0, 1, 2], [0, 1, 1]]),
    ],
)
def test_ordered_unmasking(settings, trace):
    network, seen = ExactDenoiser(np.einsum("a,b,c", [0.8, 0.2], [0.4, 0.6], [0.1, 0.9])), []
    sample(network, "masked", 1, length=3, watch=lambda x: seen.append(x[0].tolist()), **settings)
    assert seen == trace


@pytest.mark.parametrize(
    ("noise", "settings"),
    [
        ("masked", {"adaptive": 0.3, "loops": 6}),
        ("masked", {"precision": "float32"}),
        ("masked", {"sampler": "top-k", "temperature": 1.0}),
        ("masked", {"sampler": "spread"}),
        ("masked", {"sampler": "remask", "sampler_settings": {"eta": 0.3}}),
        ("masked", {"sampler": "threshold", "sampler_settings": {"threshold": 0.2, "window": 3}}),
        ("masked", {"sampler": "entropy-bound", "sampler_settings": {"gamma": 3}}),
        ("uniform", {"top_p": 0.8}),
        ("uniform", {"precision": "float32", "sampler": "greedy"}),
        ("none", {}),
    ],
)
def test_a_sample_depends_on_its_index_and_not_on_its_batch(noise, settings):
    network = oracle.random_network(causal=noise == "none", time_conditioning=noise != "none")
    together, alone = (
        sample(network, noise, rows, 8, given=2, steps=4, **settings) for rows in (6, np.array([4]))
    )
    assert (together.x[4] == alone.x[0]).all()
    assert (together.calls[4], together.position_loops[4]) == (
        alone.calls[0],
        alone.position_loops[0],
    )
    assert len(np.unique(together.x, axis=0)) > 3
    assert not together.x[:, :2].any()


@pytest.mark.parametrize("temperature", [0.0, 0.5, 1.0, 1e9])
def test_temperature_scales_the_logits_and_never_yields_the_mask(temperature):
    head, states = (
        oracle.random_network().output.requires_grad_(False),
        torch.ones(5000, 8).double(),
    )
    tokens = draw_tokens(head, states, (torch.arange(5000).double() + 0.5) / 5000, temperature)
    expected = (head.logits(states[0])[:10] / max(temperature, 1e-9)).softmax(0)
    np.testing.assert_allclose(np.bincount(tokens, minlength=11) / 5000, [*expected, 0], atol=3e-4)


def test_top_p_keeps_the_smallest_set_that_reaches_the_mass():
    head, states = (
        ExactDenoiser(np.ones(3)).output,
        torch.tensor([[0.2, 0.5, 0.3, 1]]).double().log(),
    )
    assert distribution(head, states, top_p=0.7)[0].tolist() == pytest.approx([0, 0.625, 0.375, 0])


def test_a_token_rarer_than_float32_resolves_can_be_drawn():
    head, states = ExactDenoiser(np.ones(2)).output.float(), torch.tensor([[0.0, -25.0, 0.0]] * 2)
    assert draw_tokens(
        head, states, torch.tensor([1 - 1e-10, 1 - 1e-12], dtype=torch.float64)
    ).tolist() == [0, 1]


@pytest.mark.parametrize(("x", "share"), [(0.1, 0.951), (1, 0.582), (4, 0.075)])
def test_the_float32_draw_gives_a_rare_token_only_a_share_of_its_chance(monkeypatch, x, share):
    """Uniforms lie on a grid of spacing e. A weight of e / x then gets x / (exp(x) - 1) of it."""
    spacing = 2.0**-24
    assert not (torch.rand(1000, dtype=torch.float32).double() % spacing).any()
    # Every uniform with which the rare token could win, against evenly spread ones of its rival.
    rival = (torch.arange(2000).double() + 0.5) / 2000
    own = 1 - spacing * torch.arange(1, 201).double()
    u = torch.cartesian_prod(rival, own)
    monkeypatch.setattr(torch, "rand", lambda shape, dtype, **_: u.to(dtype))
    weights = torch.tensor([1, spacing / x]).double().expand_as(u)
    wins = draw_in_float32([weights], Draws(0, 0, np.arange(1), 1), row=0, step=0).sum().item()
    chance = spacing * wins / len(rival)
    assert chance / (spacing / x) == pytest.approx(share, abs=0.005)


@pytest.mark.parametrize(
    ("noise", "settings", "message"),
    [
        ("uniform", {"sampler": "top-k"}, "does not fit a uniform-noise model"),
        ("masked", {"sampler": "greedy"}, "does not fit a masked model"),
        ("none", {"sampler": "ancestral"}, "does not fit an autoregressive model"),
        ("masked", {"sampler": "ancestrl"}, "did you mean"),
        ("none", {"adaptive": 0.1}, "whole sequence"),
        ("masked", {"top_k": 50}, "use --top-p"),
        ("masked", {"top_p": 0.0}, "top_p must be"),
        ("masked", {"temperature": float("nan")}, "temperature must be"),
    ],
)
def test_settings_that_do_not_fit_are_refused(noise, settings, message):
    with pytest.raises(UserError, match=message):
        noise_kind(noise).sampling(16, 4, **settings)


@pytest.mark.parametrize(
    ("noise", "settings", "times"),
    [
        ("masked", {"steps": 4}, [1, 0.75, 0.5, 0.25]),
        ("masked", {"steps": 4, "precision": "float32"}, [1, 0.75, 0.5, 0.25]),
        ("masked", {"sampler": "top-k", "top_k": 2}, [1, 0.5]),
        ("masked", {"sampler": "left-to-right"}, [1, 0.75, 0.5, 0.25]),
        ("masked", {"sampler": "spread", "steps": 2}, [1, 0.5]),
        ("masked", {"sampler": "remask", "steps": 4}, [1, 0.75, 0.5, 0.25]),
        ("uniform", {"steps": 2}, [1, 0.5, 0]),
    ],
)
def test_each_call_tells_the_network_its_time(noise, settings, times):
    network = oracle.random_network(time_conditioning=True)
    told = []
    network.register_forward_pre_hook(lambda _, given: told.append(given[0].sigma[0].item()))
    sample(network, noise, 20, length=5, given=1, **settings)
    assert -np.expm1(-np.array(told)) / 0.999 == pytest.approx(times, abs=1e-4)
