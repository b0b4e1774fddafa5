"""The evaluations that a sweep or a comparison asks for. Each is done once for a model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from filelock import Timeout

from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.stored import fingerprint, write_bytes
from pretrain.experiments.sweep import Point
from pretrain.formats.model_folder import find_model
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import make_plan
from pretrain.recipe.resolve import resolve

logger = logging.getLogger(__name__)

# Given a run and the arguments of `pretrain eval RUN`, it stores the results in the run.
Evaluate = Callable[[Path, str], None]

_NO_WAIT = 0
_NO_TIMEOUT = -1


def moved_data(point: Point) -> Path | None:
    """Return the point's data, which must be what the run trained on. A mixture gives None."""
    corpus = make_plan(resolve(point.flags)[0], point.folder).corpus
    if corpus is None or corpus.fingerprint != point.folder.summary()["data_fingerprint"]:
        raise UserError(
            f"{point.name} was trained on other data; to evaluate on this, put --data in `eval`"
        )
    return corpus.folders[0] if len(corpus.folders) == 1 else None


def evaluate_due(points: Sequence[Point], evaluate: Evaluate) -> list[str]:
    """Run the points' missing evaluations, and return what failed.

    Several commands can share the work. A point that another holds is put off, then waited for.
    """
    errors: list[str] = []
    waiting = [point for point in points if point.evaluations]
    for timeout in (_NO_WAIT, _NO_TIMEOUT):
        due = waiting
        waiting = []
        for point in due:
            try:
                with lock_on(point.folder.evaluations / ".lock").acquire(timeout):
                    errors += evaluate_run(point.folder, point.evaluations, evaluate)
            except Timeout:
                waiting.append(point)
    return errors


def evaluate_run(run: RunFolder, lines: Sequence[str], evaluate: Evaluate) -> Iterator[str]:
    """Run the eval lines that are not done yet, and yield what failed."""
    weights = find_model(run.path)[1].weights_sha256
    folder = run.evaluations
    for line in lines:
        # It names the line's results, so that deleting one brings the evaluation back.
        receipt = folder / f".done-{fingerprint([line, weights])}"
        if receipt.exists() and all((folder / n).exists() for n in receipt.read_text().split()):
            continue
        logger.info("%s: %s", run.path.name, line)
        before = _versions(folder)
        try:
            evaluate(run.path, line)
        except UserError as error:
            yield f"{run.path.name}: {error}"
        else:
            names = sorted(name for name, *_ in _versions(folder) - before)
            write_bytes(receipt, "\n".join(names).encode())


def _versions(folder: Path) -> set[tuple[str, int, int]]:
    stats = {path.name: path.stat() for path in folder.glob("*.json")}
    return {(name, stat.st_ino, stat.st_mtime_ns) for name, stat in stats.items()}
