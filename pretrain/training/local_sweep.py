"""A sweep's points, trained one after another in this process."""

import logging
from dataclasses import dataclass, field

from data_pipeline.errors import UserError
from data_pipeline.locking import InUseError
from pretrain.experiments.comparison import shared_device
from pretrain.experiments.submission import snapshot_due_points, submitting
from pretrain.experiments.sweep import Sweep
from pretrain.planning.plan import make_plan
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.start import train

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    """`trained` and `failed` hold names of points."""

    trained: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    stopped: bool = False


def train_due_points(sweep: Sweep, place: Place, stop: StopRequest) -> Outcome:
    """Several processes can share a sweep, because each skips the points that another holds."""
    with submitting(sweep):
        due = snapshot_due_points(sweep, ranks=1)
    outcome = Outcome()
    with process_group(place, timeout_minutes=20, choice=shared_device(due.values())) as ranks:
        for name, entry in due.items():
            if entry.folder.in_use or entry.folder.finished:
                continue
            if entry.waits_for:
                logger.info("%s waits for its trunk, %s", name, entry.waits_for)
                continue
            try:
                plan = make_plan(entry.plan.recipe, entry.folder) if entry.branch else entry.plan
                finished = train(plan, entry.deepspeed, entry.folder, ranks, stop)
            except InUseError:
                continue
            except UserError as error:
                logger.warning("%s failed: %s", name, error)
                outcome.failed.append(name)
                continue
            if not finished:
                outcome.stopped = True
                break
            outcome.trained.append(name)
            done = sum(point.folder.finished for point in sweep.points)
            logger.info("%s is trained (%d of %d in %s)", name, done, len(sweep.points), sweep.name)
    return outcome
