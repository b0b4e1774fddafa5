"""Decoding block by block, and past the row."""

import numpy as np
import pytest
import torch

import pretrain
from pretrain.draws import Draws
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.forward import Cached
from pretrain.sampling.process import PartialRows, Process
from tests import oracle
from tests.pretrain.sampling.test_few_steps import all_rows, likelihoods
from tests.pretrain.sampling.test_samplers import assert_frequencies, sample
from tests.support import error_of, output_of

BLOCKS = Pattern("blocks", 3)
PROMPTS = np.array([1, 2, 7, 4])


def filled(network, rows=range(4), stops=(), **settings):
    rows = np.array(rows)
    free = np.arange(11) >= PROMPTS[rows, None]
    partial_rows = PartialRows(np.ones(free.shape, np.int64), free, stops=stops)
    sampling = noise_kind("masked").sampling(11, 2, temperature=1.0, **settings)
    process = Process(network, partial_rows, Draws(0, 0, rows, len(rows)), sampling)
    noise_kind("masked").fill(process)
    return process


def without_a_cache(self, where, sigma):
    """Training's own pass, in which the finished blocks are the clean half."""
    states = self._network(
        Inputs(self._ids, clean=self._ids, sigma=torch.from_numpy(sigma)), loops=2
    )
    return states[torch.from_numpy(where)], np.zeros(len(where), np.int64)


@pytest.mark.parametrize(
    "shape", [{}, {"shift_outputs": True, "document_edge": 3}, {"time_conditioning": True}]
)
@pytest.mark.parametrize("sampler", noise_kind("masked").samplers)
def test_cached_decoding_gives_the_tokens_of_trainings_pass(shape, sampler, monkeypatch):
    network = oracle.random_network(pattern=BLOCKS, **shape)
    cached = filled(network, sampler=sampler, steps=8)
    alone = filled(network, rows=[2], sampler=sampler, steps=8)
    assert (alone.x[0] == cached.x[2]).all()
    assert (alone.calls[0], alone.positions[0]) == (cached.calls[2], cached.positions[2])
    with_cache = Cached.__call__

    def compared(*arguments):
        states, positions = without_a_cache(*arguments)
        torch.testing.assert_close(with_cache(*arguments)[0], states)
        return states, positions

    monkeypatch.setattr(Cached, "__call__", compared)
    assert (filled(network, sampler=sampler, steps=8).x == cached.x).all()


def test_a_block_costs_its_steps_and_one_more_pass_for_the_cache():
    process = filled(oracle.random_network(pattern=BLOCKS), rows=[0], sampler="spread", steps=8)
    assert (process.calls[0], process.positions[0]) == (8, 2 * 11 + 9)


def test_a_row_ends_with_the_block_that_holds_its_end():
    network = oracle.random_network(pattern=BLOCKS)
    whole = filled(network, rows=[0])
    end = whole.x[0, 4]
    stopped = filled(network, rows=[0], stops=[end])
    edge = 3 if end in whole.x[0, 1:3] else 6
    assert stopped.x[0].tolist() == [*whole.x[0, :edge], *[end] * (11 - edge)]
    assert stopped.calls[0] < whole.calls[0]


def test_the_few_step_likelihood_is_the_law_of_the_samples():
    network = oracle.random_network(pattern=Pattern("blocks", 2), vocab=3, mask_id=2)
    settings = {"sampler": "spread", "steps": 2}
    chances = likelihoods(network, "masked", all_rows(4), **settings)
    assert chances.sum() == pytest.approx(1)
    drawn = sample(network, "masked", 6000, length=4, **settings).x
    assert_frequencies(drawn, dict(zip(map(tuple, all_rows(4)), chances, strict=True)))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mdlm", "udlm", "bd3lm", "ar"])
def test_a_limit_on_new_tokens_cuts_the_same_sample_or_goes_past_the_row(trained, recipe, capsys):
    run = trained(recipe)
    model = pretrain.load(run)
    prompts = ["a", "of the"]
    wholes, shorts = (model.generate(2, prompt=prompts, max_new_tokens=n) for n in (None, 3))
    for number, (whole, short) in enumerate(zip(wholes, shorts, strict=True)):
        given = 1 + len(model.vocabulary.encode(prompts[number // 2]))
        assert short.ids == [*whole.ids[: given + 3], whole.ids[-1]]
        assert (short.flops < whole.flops) == (recipe in ("bd3lm", "ar"))
    flags = ["sample", run, "--prompt", "a", "--max-new-tokens", 40, "--json"]
    if recipe in ("mdlm", "udlm"):
        assert "room for 13 new tokens" in error_of(capsys, *flags)
    else:
        (long,) = output_of(capsys, *flags)
        assert (len(long["ids"]), long["ids"][:15]) == (43, wholes[0].ids[:15])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["mdlm", "bd3lm", "ar"])
def test_an_answer_stops_at_its_eos(trained, prompted, recipe):
    model = pretrain.load(trained(recipe, prompted))
    samples = model.generate(8, prompt="1+2", max_new_tokens=10)
    eos = model.config.tokenizer.eos
    assert all(eos not in each.ids[:-1] for each in samples)
    assert any(each.ids[-1] == eos and len(each.ids) < 10 for each in samples)
