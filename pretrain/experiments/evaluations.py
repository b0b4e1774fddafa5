"""The evaluations that a sweep file asks for. Each is done once for each set of weights."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.experiments.sweep import Point
from pretrain.model_config import find_model

logger = logging.getLogger(__name__)


def evaluate_due(points: Sequence[Point], evaluate: Callable[[Path, str], None]) -> list[str]:
    """`evaluate(run, line)` stores its results in the run. Returns what failed, and why."""
    errors = []
    for point in points:
        weights = find_model(point.folder.path)[1].weights_sha256
        for line in point.evaluations:
            done = point.folder.evaluations / f".done-{fingerprint([line, weights])}"
            if done.exists():
                continue
            logger.info("%s: %s", point.name, line)
            try:
                evaluate(point.folder.path, line)
            except UserError as error:
                errors.append(f"{point.name}: {error}")
            else:
                done.parent.mkdir(exist_ok=True)
                done.touch()
    return errors
