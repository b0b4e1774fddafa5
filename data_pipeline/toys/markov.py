"""Walks on a random Markov chain, whose true likelihood is known. The manifest keeps the chain."""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.toys.grids import grid_vocabulary, write_grids

STATES = 32
LENGTH = 32
# A state has a few likely successors. The floor keeps a wrong step's cost finite.
CONCENTRATION, FLOOR = 0.1, 0.01


def prepare_markov(
    out: Path, *, count: int = 100_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    """A walk starts at a uniformly random state. State i is the token i + 1."""
    generator = np.random.default_rng(seed)
    peaked = generator.dirichlet([CONCENTRATION] * STATES, STATES)
    transitions = (1 - FLOOR) * peaked + FLOOR / STATES
    thresholds, walks = transitions.cumsum(1)[:, :-1], [generator.integers(STATES, size=count)]
    while len(walks) < LENGTH:
        walks.append((thresholds[walks[-1]] < generator.random((count, 1))).sum(1))
    vocabulary = grid_vocabulary([str(state) for state in range(STATES)])
    rows = 1 + np.stack(walks, axis=1)
    return write_grids(
        out, vocabulary, rows, None, val_last, "markov", transitions=transitions.tolist()
    )
