"""Whether a Slurm job whose run is unfinished should go back into the queue."""

import logging

from data_pipeline.console import USER_ERROR
from data_pipeline.stored import read_json, write_json
from pretrain.formats.run_folder import RunFolder
from pretrain.training.launching.stopping import STOP_FILE, STOPPED
from pretrain.training.tuning.out_of_memory import too_large

logger = logging.getLogger(__name__)

MAX_IDLE_ATTEMPTS = 3


def should_start_again(folder: RunFolder, status: int) -> bool:
    """On the same nodes, if the last attempt ended by ruling a layout out."""
    record = folder.path / ".layouts-tried.json"
    failures = len(too_large(folder)) + len(too_large(folder.teacher))
    if failures <= (read_json(record)["failures"] if record.exists() else 0):
        return False
    write_json(record, {"failures": failures})
    # One rank takes a leaner layout by itself, and may then have stopped for another reason.
    if status in (STOPPED, USER_ERROR):
        return False
    logger.info("starting again in this allocation, with a leaner layout")
    return True


def should_requeue(folder: RunFolder, job: str, status: int) -> bool:
    """Yes, unless the user is needed or attempts keep ending without a newly saved step."""
    summary = folder.latest_summary()
    if status == USER_ERROR or summary.get("needs_user") or folder.out_of_memory_file.exists():
        logger.info("not requeued: the error above would come again")
        return False
    if summary.get("stopped_by") == STOP_FILE:
        logger.info("not requeued, because the stop file was used; submit the job again to resume")
        return False
    record = folder.path / ".attempts.json"
    earlier = read_json(record) if record.exists() else {}
    # FLOPs, unlike steps, go on rising when a student takes over from its teacher.
    before = earlier.get("flops", 0)
    now = summary.get("flops", 0)
    idle_before = earlier["idle"] if earlier.get("job") == job else 0
    idle = 0 if now > before else idle_before + 1
    folder.path.mkdir(parents=True, exist_ok=True)
    write_json(record, {"job": job, "flops": max(before, now), "idle": idle})
    if idle >= MAX_IDLE_ATTEMPTS:
        logger.info("not requeued: %d attempts in a row have saved no new step", idle)
        return False
    logger.info("requeueing, to resume after step %d", summary.get("steps", 0))
    return True
