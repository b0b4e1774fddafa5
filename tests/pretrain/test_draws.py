import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pretrain.draws import bits, permute, uniform


def test_the_hash_is_splitmix64():
    # The generator's published first outputs for the seed 0. Stored runs depend on these.
    assert bits(np.arange(2)).tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


def test_draws_are_uniform_and_independent_along_every_coordinate():
    u = uniform(np.arange(40)[:, None, None], "noise", np.arange(50)[:, None], np.arange(60))
    counts = np.histogram(u, bins=100, range=(0, 1))[0]
    assert ((counts - 1200) ** 2 / 1200).sum() < 150
    for axis in range(3):
        assert abs(np.corrcoef(u.ravel(), np.roll(u, 1, axis).ravel())[0, 1]) < 0.012
    assert len(np.unique(u)) == u.size


@given(st.integers(1, 3000), st.integers(0, 2**63 - 1))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


def test_permute_scatters_a_trillion_rows():
    places = permute(np.arange(4000), 10**12, 7)
    assert np.histogram(places, bins=8, range=(0, 10**12))[0].min() > 420
    assert (places != permute(np.arange(4000), 10**12, 8)).all()
