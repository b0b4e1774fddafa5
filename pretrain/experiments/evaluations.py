"""The evaluations that a sweep file asks for. Each is done once for each set of weights."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.stored import write_bytes
from pretrain.experiments.sweep import Point
from pretrain.model_config import find_model
from pretrain.recipe.plan import make_plan
from pretrain.recipe.resolve import resolve

logger = logging.getLogger(__name__)


def moved_data(point: Point) -> Path | None:
    """The point's data, once it is known to be what the run trained on. None for a mixture."""
    corpus = make_plan(resolve(point.flags)[0]).corpus
    if corpus is None or corpus.fingerprint != point.folder.summary()["data_fingerprint"]:
        raise UserError(
            f"{point.name} was trained on other data; to evaluate on this, put --data in `eval`"
        )
    return corpus.folders[0] if len(corpus.folders) == 1 else None


def evaluate_due(points: Sequence[Point], evaluate: Callable[[Point, str], None]) -> list[str]:
    """`evaluate(point, line)` stores its results in the run. Returns what failed, and why.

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


def _evaluate_point(point: Point, evaluate: Callable[[Point, str], None]) -> Iterator[str]:
    weights, folder = find_model(point.folder.path)[1].weights_sha256, point.folder.evaluations
    for line in point.evaluations:
        # It names the line's results, so that deleting one brings the evaluation back.
        receipt = folder / f".done-{fingerprint([line, weights])}"
        if receipt.exists() and all((folder / n).exists() for n in receipt.read_text().split()):
            continue
        logger.info("%s: %s", point.name, line)
        before = _versions(folder)
        try:
            evaluate(point, line)
        except UserError as error:
            yield f"{point.name}: {error}"
        else:
            names = sorted(name for name, *_ in _versions(folder) - before)
            write_bytes(receipt, "\n".join(names).encode())


def _versions(folder: Path) -> set[tuple[str, int, int]]:
    stats = {path.name: path.stat() for path in folder.glob("*.json")}
    return {(name, stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}
