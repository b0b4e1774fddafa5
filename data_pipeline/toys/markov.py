"""Walks on a random Markov chain, whose true likelihood is known. The manifest keeps the chain."""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.toys.grids import grid_vocabulary, write_grids

STATES = 32
LENGTH = 32
# A state has a few likely successors. The floor keeps a wrong step's cost finite.
CONCENTRATION = 0.1
FLOOR = 0.01


def prepare_markov(
    out: Path, *, count: int = 100_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    """A walk starts at a uniformly random state. State i is the token i + 1."""
    generator = np.random.default_rng(seed)
    peaked = generator.dirichlet([CONCENTRATION] * STATES, size=STATES)
    transitions = (1 - FLOOR) * peaked + FLOOR / STATES
    thresholds = transitions.cumsum(axis=1)[:, :-1]
    states = generator.integers(STATES, size=count)
    steps = [states]
    while len(steps) < LENGTH:
        draws = generator.random((count, 1))
        states = np.count_nonzero(thresholds[states] < draws, axis=1)
        steps.append(states)
    walks = np.stack(steps, axis=1)
    vocabulary = grid_vocabulary([str(state) for state in range(STATES)])
    return write_grids(
        out,
        vocabulary,
        answers=1 + walks,
        held_out=val_last,
        task="markov",
        transitions=transitions.tolist(),
    )
