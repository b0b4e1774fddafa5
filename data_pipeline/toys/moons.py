"""Two moons, quantized: a point is two tokens, its x bin and its y bin."""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.toys.grids import grid_vocabulary, write_grids

BINS = 64
NOISE = 0.05
_LOW, _HIGH = np.array([-1.25, -0.75]), np.array([2.25, 1.25])


def prepare_moons(
    out: Path, *, count: int = 100_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    generator = np.random.default_rng(seed)
    angle = generator.uniform(0, np.pi, count)
    upper = np.stack([np.cos(angle), np.sin(angle)], axis=1)
    points = np.where(generator.random((count, 1)) < 0.5, upper, [1, 0.5] - upper)
    points += generator.normal(0, NOISE, points.shape)
    bins = ((points - _LOW) / (_HIGH - _LOW) * BINS).astype(np.int64).clip(0, BINS - 1)
    vocabulary = grid_vocabulary([str(number) for number in range(BINS)])
    return write_grids(out, vocabulary, 1 + bins, None, val_last, "moons")
