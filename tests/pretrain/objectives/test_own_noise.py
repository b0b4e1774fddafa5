"""GIDD's bound against an enumeration, and the checks of a new noise."""

import itertools
from importlib import import_module

import numpy as np
import pytest
import torch

from data_pipeline import UserError
from pretrain.extend import Alphabet
from pretrain.noise.kinds import MASKED, Uniform
from pretrain.training.plugin_checks import check_hidden_tokens, check_known_values, check_noise

ALPHABET = Alphabet(vocab=3, mask_id=2)
ROWS = torch.tensor(list(itertools.product(range(3), repeat=2)))
CLEAN = [0, 1, 3, 4]
STEPS = 500


@pytest.fixture
def gidd(ideas_installed):
    return import_module("dlm_gidd")


def logits_of(scale):
    """An arbitrary network, as a table [9 noisy rows, 2 positions, V]."""
    generator = torch.Generator().manual_seed(0)
    logits = scale * torch.randn(9, 2, 3, generator=generator, dtype=torch.float64)
    return logits.index_fill(2, torch.tensor(2), -1e6)


def of_rows(by_position):
    """From the laws [..., 2, V] of both positions to that of the row [..., 9]."""
    return (by_position[..., 0, :, None] * by_position[..., 1, None, :]).flatten(-2)


def enumerated(noise, logits):
    """Return each clean row's bound, its NLL under the sampler, and the bound of that chain."""
    x0 = torch.eye(3).double()[ROWS[CLEAN]]
    f, xt = logits.flatten(0, 1).softmax(1), ROWS.view(-1, 1)
    times = noise.bound_times(np.linspace(1, 0, STEPS + 1))[0].tolist()
    middles = noise.bound_times((np.arange(STEPS)[::-1] + 0.5) / STEPS)
    law = torch.eye(9).double()[8]
    bounds, chains = torch.zeros(2, 4).double()
    for (t, s), middle, weight in zip(itertools.pairwise(times), *middles, strict=True):
        p = of_rows(noise.transition(f, xt, t, s, ALPHABET).view(9, 2, 3)).nan_to_num()
        law = law @ p
        for number, truth in enumerate(x0):
            q = of_rows(noise.transition(truth.repeat(9, 1), xt, t, s, ALPHABET).view(9, 2, 3))
            at_t = of_rows(noise.marginal(truth, torch.full((2, 1), t).double(), ALPHABET))
            chains[number] += at_t @ (q.xlogy(q) - q.xlogy(p)).sum(1).nan_to_num()
            time = torch.full((18, 1), middle, dtype=torch.float64)
            tokens = ROWS[CLEAN[number]].repeat(9)[:, None]
            terms = noise.bound(logits.flatten(0, 1), tokens, xt, time, ALPHABET).view(9, 2).sum(1)
            at_middle = of_rows(noise.marginal(truth, time[:2], ALPHABET))
            bounds[number] += weight / STEPS * at_middle @ terms
    return bounds, -law[CLEAN].log(), chains


@pytest.mark.parametrize("p_uniform", [0.1, 0.5])
def test_gidds_bound_is_its_samplers_and_lies_over_the_exact_nll(gidd, p_uniform):
    bounds, nlls, chains = enumerated(gidd.Hybrid(p_uniform), logits_of(scale=1))
    assert (-nlls).exp().sum() == pytest.approx(1)
    assert (bounds > nlls).all()
    torch.testing.assert_close(bounds, chains, rtol=5 / STEPS, atol=0)


def test_gidds_bound_is_exact_for_a_network_that_knows_independent_tokens(gidd):
    bounds, *_ = enumerated(gidd.Hybrid(0.2), logits_of(scale=0))
    torch.testing.assert_close(bounds, torch.full_like(bounds, np.log(4)), rtol=1 / STEPS, atol=0)


def test_gidds_bound_holds_in_float32_with_a_real_vocabulary(gidd):
    alphabet, noise = Alphabet(50_258, mask_id=0), gidd.Hybrid(0.1)
    logits = 4 * torch.randn(12, alphabet.vocab, generator=torch.Generator().manual_seed(0))
    logits[:, 0] = -1e6
    t = torch.tensor([1e-9, 1e-3, 0.5, 1 - 1e-6], dtype=torch.float64).repeat(3)[:, None]
    x0, xt = torch.full((12, 1), 7), torch.tensor([0, 7, 9]).repeat_interleave(4)[:, None]
    rough, exact = (noise.bound(each, x0, xt, t, alphabet) for each in (logits, logits.double()))
    torch.testing.assert_close(rough, exact, rtol=1e-4, atol=1e-4)


def test_sound_noises_pass_the_checks(gidd):
    for noise in (MASKED, Uniform(), Uniform(predicts_posterior=True), gidd.Hybrid(0.3)):
        assert "follow its marginal" in check_noise(noise)
    assert "no token" in check_hidden_tokens(gidd.Gidd(kind="gidd"))
    assert "two known entropies" in check_known_values(gidd.Gidd(kind="gidd"))


@pytest.mark.parametrize(
    ("method", "spoil", "message"),
    [
        ("bound", lambda right, z, x0, xt, t, v: right(z, x0, xt, t, v) * (xt[:, 0] == 8), "nats"),
        ("corrupt", lambda right, x0, t, *more: right(x0, 0.9 * t, *more), "does not draw"),
        ("transition", lambda right, f, xt, t, s, v: right(f, xt, t, 0.9 * s, v), "must lead"),
        ("marginal", lambda right, x, t, v: right(x, 0.9 * t, v), "at t = 1"),
    ],
)
def test_the_checks_catch_each_spoilt_part(gidd, monkeypatch, method, spoil, message):
    right = getattr(gidd.Hybrid, method)

    def spoilt(self, *arguments, **keywords):
        return spoil(right.__get__(self), *arguments, *keywords.values())

    monkeypatch.setattr(gidd.Hybrid, method, spoilt)
    objective = gidd.Gidd(kind="gidd", p_uniform=0.3)
    check, checked = check_noise, objective.noise_kind
    if method == "bound":
        check, checked = check_known_values, objective
    with pytest.raises(UserError, match=message):
        check(checked)
