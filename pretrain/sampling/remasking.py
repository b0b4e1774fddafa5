"""ReMDM (arXiv 2503.00307): a written token may be masked again, and redrawn with more context.

With alpha = 1 - t, a step from t to s masks a visible token with probability
sigma = min(eta, (1 - alpha_s) / alpha_t). It fills a masked position with probability
(alpha_s - (1 - sigma) alpha_t) / (1 - alpha_t), which keeps the share of masks at s.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pretrain.sampling.process import Call, Process, require


def remask(process: Process, *, steps: int, eta: float = 0.05) -> Iterator[Call]:
    require(0 <= eta <= 1, "eta", eta, expected="between 0 and 1")
    for step, (alpha_t, alpha_s) in enumerate(pairwise(np.linspace(0, 1, steps + 1))):
        sigma = min(eta, (1 - alpha_s) / alpha_t) if step else 0
        filling = (alpha_s - (1 - sigma) * alpha_t) / (1 - alpha_t)
        u = replace(process.draws, step=step).per_position("remask", process.length)
        masked_again = process.free & ~process.open & (u < sigma)
        yield Call(process.open & (u < filling), t=(1 - alpha_t) * process.settings.start)
        process.mask(masked_again)
