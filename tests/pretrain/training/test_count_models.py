import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from pretrain.training.validation import CountModels, Pairs
from tests.examples import batch_of

TRAINING = np.random.default_rng(0).integers(6, size=(7, 5))


def test_the_bigram_is_kneser_neys():
    pairs = Counter((a, b) for row in TRAINING.tolist() for a, b in zip([11, *row], row))  # noqa: B905
    followed = Counter(b for _, b in pairs)
    models = CountModels([batch_of(TRAINING[:3]), batch_of(TRAINING[3:])], vocab=11)
    for before in range(12):
        counts = {b: count for (a, b), count in pairs.items() if a == before}
        found = []
        for token in range(11):
            expected = (followed[token] + 1) / (len(pairs) + 11)
            if counts:
                kept = max(counts.get(token, 0) - 0.75, 0)
                expected = (kept + 0.75 * len(counts) * expected) / sum(counts.values())
            found.append(math.exp(-models.bigram_nll(Pairs(np.array([before]), np.array([token])))))
            assert found[-1] == pytest.approx(expected)
        assert sum(found) == pytest.approx(1)


def test_memory_does_not_go_with_the_square_of_the_vocabulary():
    batch = batch_of(np.random.default_rng(0).integers(10**6, size=(100, 100)), vocab=10**6)
    tracemalloc.start()
    nll = CountModels([batch], vocab=10**6).bigram_nll(Pairs.of(batch)) / 10**4
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**8
    # Nearly every token has one follower, which keeps a quarter of its count.
    assert nll == pytest.approx(math.log(4), abs=0.1)
