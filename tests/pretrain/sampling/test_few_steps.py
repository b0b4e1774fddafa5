"""The few-step samplers and their likelihood, against plain versions and enumerations."""

import itertools
import sys
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from data_pipeline import UserError
from pretrain.draws import Draws
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.masked import spread_stages
from pretrain.sampling.process import Call, PartialRows
from pretrain.sampling.scoring import Scoring
from pretrain.sampling.tokens import least_surprise
from tests import oracle
from tests.exact import ExactDenoiser
from tests.pretrain.sampling.test_samplers import assert_frequencies, f, sample

MASK = 2


def sharp_network(**shape):
    network = oracle.random_network(vocab=3, mask_id=MASK, seed=3, **shape)
    network.output.weight.data *= 4
    return network


def all_rows(length):
    return np.array(list(itertools.product(range(2), repeat=length)))


def likelihoods(network, noise, rows, posterior=False, **settings):
    scoring = Scoring(
        network,
        PartialRows(rows, np.ones(rows.shape, bool)),
        Draws(0, 0, np.arange(len(rows)), len(rows)),
        noise_kind(noise).sampling(rows.shape[1], 2, temperature=1.0, **settings),
    )
    noise_kind(noise, predicts_posterior=posterior).fill(scoring)
    return np.exp(-scoring.nlls.sum(1))


def every_third(masked, _):
    offset = min(place % 3 for place in masked)
    return [place for place in masked if place % 3 == offset]


def confident(masked, p):
    best = max(masked, key=lambda place: p[place].max())
    return [place for place in masked if place == best or p[place].max() >= 0.75]


def confident_in_pairs(masked, p):
    return confident([place for place in masked if place // 2 == masked[0] // 2], p)


def within_a_nat(masked, p):
    """As the paper has it: the longest prefix whose sum, less its largest, is at most gamma."""
    entropy = {place: float(torch.special.entr(p[place]).sum()) for place in masked}
    order = sorted(masked, key=entropy.get)
    prefixes = [[entropy[place] for place in order[:n]] for n in range(1, len(order) + 1)]
    return order[: max(len(own) for own in prefixes if sum(own) - max(own) <= 0.6)]


@pytest.mark.parametrize(
    ("sampler", "own", "plain"),
    [
        ("spread", {}, every_third),
        ("threshold", {"threshold": 0.75}, confident),
        ("threshold", {"threshold": 0.75, "window": 2}, confident_in_pairs),
        ("entropy-bound", {"gamma": 0.6}, within_a_nat),
    ],
)
def test_samples_and_the_likelihood_have_the_law_of_a_plain_sampler(sampler, own, plain):
    joint = np.random.default_rng(0).dirichlet([0.3] * 32).reshape([2] * 5)
    network, rows = ExactDenoiser(joint), all_rows(5)
    chances, sizes = {}, set()
    for row in rows.tolist():
        x, chance = [MASK] * 5, 1.0
        while masked := [place for place in range(5) if x[place] == MASK]:
            p = f(network, x)
            sizes.add(len(chosen := plain(masked, p)))
            for place in chosen:
                x[place] = row[place]
                chance *= p[place, row[place]].item()
        chances[tuple(row)] = chance
    assert len(sizes) > 1
    assert sum(chances.values()) == pytest.approx(1)
    settings = {"sampler": sampler, "sampler_settings": own, "steps": 3}
    assert likelihoods(network, "masked", rows, **settings) == pytest.approx([*chances.values()])
    assert_frequencies(sample(network, "masked", 6000, length=5, **settings).x, chances)


def test_a_random_orders_nll_is_the_mean_over_all_orders():
    network, row, steps = sharp_network(), [0, 1, 1], 2
    nlls = []
    for stages in itertools.product(range(steps), repeat=3):
        shown = [[row[i] if stages[i] < stage else MASK for i in range(3)] for stage in stages]
        nlls.append(-sum(f(network, shown[i])[i, row[i]].log().item() for i in range(3)))
    found = -np.log(likelihoods(network, "masked", np.tile(row, (8000, 1)), steps=steps))
    assert found.mean() == pytest.approx(np.mean(nlls), abs=4 * np.std(nlls) / np.sqrt(8000))
    assert np.std(nlls) > 0.05


@pytest.mark.parametrize("posterior", [False, True])
def test_under_uniform_noise_the_bound_falls_to_the_true_nll(posterior):
    joint = np.array([[0.45, 0.05], [0.1, 0.4]])
    network = ExactDenoiser(joint, "uniform", posterior=posterior)
    rows = np.repeat(all_rows(2), 2000, axis=0)

    def bounds(steps):
        found = likelihoods(network, "uniform", rows, posterior=posterior, steps=steps)
        return -np.log(found).reshape(4, -1).mean(1)

    drawn = sample(network, "uniform", 40_000, posterior=posterior, steps=1).x
    true_nlls = -np.log([(drawn == row).all(1).mean() for row in all_rows(2)])
    assert (bounds(1) > true_nlls - 0.02).all()
    entropy = -joint.ravel() @ np.log(joint.ravel())
    assert joint.ravel() @ bounds(1) > entropy + 0.2
    assert joint.ravel() @ bounds(64) == pytest.approx(entropy, abs=0.03)


def test_remasking_has_the_law_of_the_papers_chain():
    network, eta, steps = sharp_network(), 0.5, 4
    chances = {(MASK, MASK): 1.0}
    for alpha_t, alpha_s in itertools.pairwise(np.linspace(0, 1, steps + 1)):
        sigma = min(eta, (1 - alpha_s) / alpha_t) if alpha_t else 0
        after = dict.fromkeys(itertools.product(range(3), repeat=2), 0.0)
        for xt, chance in chances.items():
            step = f(network, xt).numpy() * (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
            step[:, MASK] = (1 - alpha_s - sigma * alpha_t) / (1 - alpha_t)
            for place in (place for place in (0, 1) if xt[place] != MASK):
                step[place] = (1 - sigma) * np.eye(3)[xt[place]] + sigma * np.eye(3)[MASK]
            for xs in after:
                after[xs] += chance * step[0, xs[0]] * step[1, xs[1]]
        chances = after
    settings = {"sampler": "remask", "sampler_settings": {"eta": eta}, "steps": steps}
    assert_frequencies(sample(network, "masked", 40_000, **settings).x, chances)


def test_remasking_mends_tokens_that_were_drawn_together():
    network = ExactDenoiser(np.eye(2) / 2)
    settings = {"sampler": "remask", "sampler_settings": {"eta": 0.3}, "steps": 8}
    shares = []
    x = sample(
        network, "masked", 20_000, watch=lambda x: shares.append((x == 2).mean()), **settings
    )
    assert shares[1::2] == pytest.approx(np.linspace(7 / 8, 0, 8), abs=0.01)
    assert 0 < (x.x[:, 0] != x.x[:, 1]).mean() < 0.25


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 50), st.booleans())
def test_spread_takes_even_shares_and_never_two_neighbours(free, steps, halving):
    free = np.array([free])
    stages = spread_stages(free, steps, halving=halving)[free]
    counts = np.unique(stages, return_counts=True)[1]
    assert len(counts) == min(steps, free.sum())
    assert not free.any() or np.ptp(counts) <= 1
    assert steps == 1 or (stages[1:] != stages[:-1]).all()


def test_halving_takes_the_middle_of_the_widest_gap():
    stages = spread_stages(np.ones((1, 8), bool), 8, halving=True)[0]
    assert np.argsort(stages).tolist() == [0, 4, 2, 6, 1, 5, 3, 7]


def test_float32_orders_confidences_that_round_to_one():
    logits = torch.tensor([[0.0, -21.0], [0.0, -23.0]])
    assert least_surprise(logits).tolist() == pytest.approx(np.exp([-21, -23]), rel=1e-5)


@pytest.mark.parametrize(("noise", "sampler"), [("masked", "remask"), ("uniform", "greedy")])
def test_a_sampler_without_such_a_likelihood_is_refused(noise, sampler):
    network = ExactDenoiser(np.eye(2) / 2, noise)
    with pytest.raises(UserError, match="judge it with the task generation"):
        likelihoods(network, noise, all_rows(2), sampler=sampler, steps=2)


def endless(process):
    while True:
        yield Call(process.open, choose=lambda _: process.open & False)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        (lambda process: [], "ended with 2 positions still masked"),
        (lambda process: [Call(process.free | True)], "positions that are not free"),
        (lambda process: [Call(process.free[0])], r"array of bools \[1, 3\]"),
        (lambda process: [Call(process.free, choose=lambda _: ~process.free)], "not predicted"),
        (endless, "chose no position in 256 calls"),
        (lambda process, *, size: [], "needs a value for its setting size"),
        (3, "is not a sampler"),
    ],
)
def test_a_users_faulty_sampler_is_named(monkeypatch, calls, message):
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(calls=calls))
    with pytest.raises(UserError, match=message):
        sample(sharp_network(), "masked", 1, length=3, given=1, sampler="mine:calls")


@pytest.mark.parametrize(
    ("sampler", "own", "message"),
    [
        ("ancestral", {"eta": 0.1}, "has no settings"),
        ("remask", {"etta": 0.1}, "did you mean 'eta'"),
        ("remask", {"eta": "high"}, "takes a value like 0.05"),
        ("remask", {"eta": float("nan")}, "eta must be between"),
        ("threshold", {"window": 1.5}, "takes a value like 0"),
        ("threshold", {"threshold": 90}, "at most 1"),
        ("spread", {"order": "random"}, "halving or rising"),
    ],
)
def test_a_wrong_setting_is_refused(sampler, own, message):
    with pytest.raises(UserError, match=message):
        sample(sharp_network(), "masked", 1, sampler=sampler, sampler_settings=own)
