"""The evaluations that a sweep file asks for. Each is done once for each set of weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.experiments.sweep import Point
from pretrain.model_config import find_model

logger = logging.getLogger(__name__)


def evaluate_due(points: Sequence[Point], evaluate: Callable[[Path, str], None]) -> list[str]:
    """`evaluate(run, line)` stores its results in the run. Returns what failed, and why.

    Several commands can share the work. A point that another holds is put off, then waited for.
    """
    errors, waiting = list[str](), [point for point in points if point.evaluations]
    for timeout in (0, -1):
        todo, waiting = waiting, []
        for point in todo:
            lock = FileLock(point.folder.evaluations / ".lock")
            try:
                lock.acquire(timeout)
            except Timeout:
                waiting.append(point)
                continue
            try:
                errors += _evaluate_point(point, evaluate)
            finally:
                lock.release()
    return errors


def _evaluate_point(point: Point, evaluate: Callable[[Path, str], None]) -> Iterator[str]:
    weights = find_model(point.folder.path)[1].weights_sha256
    for line in point.evaluations:
        done = point.folder.evaluations / f".done-{fingerprint([line, weights])}"
        if done.exists():
            continue
        logger.info("%s: %s", point.name, line)
        try:
            evaluate(point.folder.path, line)
        except UserError as error:
            yield f"{point.name}: {error}"
        else:
            done.touch()
