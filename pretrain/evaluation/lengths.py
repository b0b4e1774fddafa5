"""The cost of a padded row's length, which a diffusion model is given.

p(row) = p(length) p(row | length), and the model's bound covers only the second factor. The first
is taken from the lengths of training rows, from which its sampler draws too.
"""

from collections.abc import Sequence

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Floats


def length_nlls(batch: Batch, training_lengths: Sequence[int]) -> Floats:
    """-log p(length) of each row. It is 0 for a model that is not given lengths, and has none.

    Witten and Bell's smoothing spreads one count for each distinct length over all lengths.
    """
    if not training_lengths:
        return np.zeros(len(batch.x0))
    counts = np.bincount(training_lengths, minlength=batch.length + 1)
    distinct = np.count_nonzero(counts)
    shares = (counts + distinct / batch.length) / (len(training_lengths) + distinct)
    lengths = (batch.corruptible | batch.frame).sum(1)
    return -np.log(shares[lengths])
