"""Drafting and checking, against the causal law and against whole passes without a cache."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from pretrain.draws import Draws
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs
from pretrain.noise.kinds import Drafting
from pretrain.sampling import verification
from pretrain.sampling.process import PartialRows, Process
from pretrain.sampling.scoring import Scoring
from pretrain.sampling.tokens import distribution
from tests import oracle
from tests.pretrain.sampling.test_samplers import assert_frequencies

SHAPES = [{}, {"document_edge": 1}, {"positions": "learned", "length": 14}, {"kv_heads": 1}]


def network_of(size=3, vocab=5, **shape):
    pattern = Pattern("causal", draft_length=size)
    network = oracle.random_network(
        pattern=pattern, vocab=vocab, mask_id=vocab - 1, seed=2, **shape
    )
    network.output.weight.data *= 2
    return network.eval()


def filled(network, ids, free, stops=(), kind=Process, numbers=None, **settings):
    numbers = np.arange(len(ids)) if numbers is None else numbers
    sampling = Drafting().sampling(ids.shape[1], 2, **settings)
    process = kind(network, PartialRows(ids, free, stops=stops), Draws(0, 0, numbers, 1), sampling)
    Drafting().fill(process)
    return process


def prompts(rows=24, length=14):
    """Prompts of every length, with a given token in the middle and at the end of some rows."""
    ids = np.random.default_rng(0).integers(4, size=(rows, length))
    free = np.arange(length) > np.arange(rows)[:, None] % length
    free[::3, [9, -1]] = False
    return ids, free


@torch.no_grad()
def causal_chances(network, rows, **settings):
    states = network(Inputs(torch.tensor(rows)), loops=2)[:, :-1]
    laws = distribution(network.output, states.flatten(0, 1), **settings)
    return laws.gather(1, torch.tensor(rows)[:, 1:].reshape(-1, 1)).view(len(rows), -1).prod(1)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.6}, {"temperature": 1.5, "top_p": 0.8}])
def test_every_path_of_drafts_and_refusals_adds_up_to_the_causal_law(monkeypatch, settings):
    """Each random choice follows a script. A script's chance is the product of its choices'."""
    network = network_of(vocab=3)
    rows = [(0, *rest) for rest in itertools.product(range(2), repeat=3)]
    scripts = np.array(list(itertools.product(range(2), repeat=11)))
    chances, used = np.ones(len(scripts)), itertools.count()

    def choose(verifier, second):
        bit = scripts[:, next(used)]
        is_live = verifier._process.open.any(1)
        chances[:] *= np.where(is_live, np.where(bit, second, 1 - second), 0.5)
        return bit

    def drawn(self, weights, purpose):
        second = (weights[..., 1] / weights.sum(2)).nan_to_num().numpy()
        if not self._process.open.any():
            return torch.zeros(second.shape, dtype=torch.int64)
        return torch.tensor(np.stack([choose(self, each) for each in second.T], axis=1))

    def passing(self, p, q):
        ratio = (p / q).gather(2, self._drafts[..., None])[..., 0].nan_to_num().clamp(max=1).numpy()
        return np.cumprod([choose(self, each) for each in ratio.T], axis=0).sum(0)

    monkeypatch.setattr(verification._Verifier, "_drawn", drawn)
    monkeypatch.setattr(verification._Verifier, "_passing", passing)
    ids = np.zeros((len(scripts), 4), np.int64)
    process = filled(network, ids, np.broadcast_to(np.arange(4) > 0, ids.shape).copy(), **settings)
    assert "top_p" in settings or len(set(process.calls[chances > 0])) > 1
    found = [chances[(process.x == row).all(1)].sum() for row in rows]
    np.testing.assert_allclose(found, causal_chances(network, rows, **settings), atol=1e-12)


def test_the_real_draws_follow_that_law_too():
    network = network_of(vocab=4)
    rows = [(0, *rest) for rest in itertools.product(range(3), repeat=4)]
    ids = np.zeros((12_000, 5), np.int64)
    free = np.broadcast_to(np.arange(5) > 0, ids.shape).copy()
    process = filled(network, ids, free, temperature=0.8, top_p=0.95)
    chances = causal_chances(network, rows, temperature=0.8, top_p=0.95).tolist()
    assert_frequencies(process.x, dict(zip(rows, chances, strict=True)))


@pytest.mark.parametrize("stops", [(), (2, 0)])
@pytest.mark.parametrize("shape", SHAPES)
def test_greedy_text_is_that_of_one_token_a_call(shape, stops):
    network, (ids, free) = network_of(**shape), prompts()
    drafted, plain = (
        filled(network, ids, free, stops, sampler=name, temperature=0)
        for name in ("verify", "left-to-right")
    )
    np.testing.assert_array_equal(drafted.x, plain.x)


def test_fewer_drafts_than_a_block_has_give_the_same_text_from_shorter_calls():
    network, (ids, free) = network_of(size=5), prompts()
    fewer, every = (
        filled(network, ids, free, temperature=0, sampler_settings={"drafts": drafts})
        for drafts in (2, 7)
    )
    np.testing.assert_array_equal(fewer.x, every.x)
    assert [each.positions[0] / each.calls[0] for each in (fewer, every)] == [3 + 15, 5 + 25]
    assert fewer.calls.sum() < free.sum()


def test_a_row_advances_as_it_would_alone():
    network, (ids, free) = network_of(document_edge=1), prompts()
    together = filled(network, ids, free)
    assert together.calls.sum() < free.sum()
    for row in (0, 4, 9):
        alone = filled(network, ids[[row]], free[[row]], numbers=np.array([row]))
        assert (alone.x[0].tolist(), alone.calls[0]) == (
            together.x[row].tolist(),
            together.calls[row],
        )


def test_its_likelihood_is_the_causal_one_and_its_calls_are_those_of_its_samples():
    network = network_of()
    ids = np.zeros((2000, 10), np.int64)
    free = np.broadcast_to(np.arange(10) > 0, ids.shape).copy()
    sampled = filled(network, ids, free)
    scored = filled(network, sampled.x, free, kind=Scoring, numbers=np.arange(2000, 4000))
    np.testing.assert_allclose(scored.nlls.sum(1), -causal_chances(network, sampled.x).log())
    assert scored.calls.mean() == pytest.approx(sampled.calls.mean(), rel=0.02)


@pytest.mark.parametrize("shape", SHAPES)
def test_drafts_and_block_samplers_see_what_training_shows(shape):
    network = network_of(**shape)
    clean = torch.tensor(prompts()[0][:, :12])
    trained = network(Inputs(torch.full_like(clean, 4), clean=clean), loops=2).detach()
    free = np.broadcast_to(np.arange(12) >= 3, clean.shape).copy()
    in_blocks = filled(network, clean.numpy(), free, kind=Scoring, sampler="spread", steps=1)
    logits = network.output.logits(trained[:, 3:12]).detach()
    nlls = -logits.log_softmax(2).gather(2, clean[:, 3:, None])[..., 0]
    np.testing.assert_allclose(in_blocks.nlls[:, 3:], nlls)

    process = Process(
        network,
        PartialRows(clean.numpy(), free & (np.arange(12) > 3)),
        Draws(0, 0, np.arange(24), 1),
        Drafting().sampling(12, 2),
    )
    verifier = verification._Verifier(process, most_drafts=2)
    verifier._drafts = clean[:, 4:6]
    torch.testing.assert_close(verifier._call()[:, -3:], trained[:, 6:9])


@pytest.mark.parametrize("shape", SHAPES)
def test_no_state_sees_the_token_that_it_predicts(shape):
    network = network_of(**shape)
    clean = torch.tensor(prompts()[0][:, :12])
    inputs = Inputs(clean.masked_fill(torch.rand(clean.shape) < 0.6, 4), clean=clean)
    noisy, causal = network(inputs, loops=2).chunk(2, dim=1)
    torch.testing.assert_close(causal, network(Inputs(clean), loops=2))
    for start in range(0, 12, 3):
        other = torch.where(torch.arange(12) >= start, (clean + 1) % 4, clean)
        changed = network(replace(inputs, clean=other), loops=2)
        torch.testing.assert_close(changed[:, : start + 3], noisy[:, : start + 3])
