"""Samples of two small distributions that are known exactly."""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.toys.grids import grid_vocabulary, write_grids

BINS = 64
NOISE = 0.05
_LOW = np.array([-1.25, -0.75])
_HIGH = np.array([2.25, 1.25])


def prepare_moons(
    out: Path, *, count: int = 100_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    """Write the two moons, quantized: a point is two tokens, its x bin and its y bin."""
    generator = np.random.default_rng(seed)
    angle = generator.uniform(0, np.pi, size=count)
    upper = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    lower = [1, 0.5] - upper
    on_upper = generator.random((count, 1)) < 0.5
    points = np.where(on_upper, upper, lower)
    points += generator.normal(scale=NOISE, size=points.shape)
    scaled = (points - _LOW) / (_HIGH - _LOW) * BINS
    bins = scaled.astype(np.int64).clip(0, BINS - 1)
    vocabulary = grid_vocabulary([str(number) for number in range(BINS)])
    return write_grids(out, vocabulary, answers=1 + bins, held_out=val_last, task="moons")


STATES = 32
LENGTH = 32
# A state has a few likely successors. The floor keeps a wrong step's cost finite.
CONCENTRATION = 0.1
FLOOR = 0.01


def prepare_markov(
    out: Path, *, count: int = 100_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    """Write walks on a random Markov chain, which the manifest keeps for its true likelihood.

    A walk starts at a uniformly random state. State i is the token i + 1.
    """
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
