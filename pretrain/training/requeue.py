"""Whether a Slurm job whose run is unfinished should go back into the queue."""

import logging
from typing import Any

from data_pipeline.console import USER_ERROR
from data_pipeline.stored import read_json, write_json
from pretrain.run_folder import RunFolder
from pretrain.training.stopping import STOP_FILE

logger = logging.getLogger(__name__)

MAX_IDLE_ATTEMPTS = 3


def should_requeue(folder: RunFolder, job: str, status: int) -> bool:
    """Yes, unless the user is needed or attempts keep ending without a newly saved step."""
    summary = folder.summary() if folder.summary_file.exists() else {"steps": 0}
    if status == USER_ERROR or summary.get("needs_user"):
        logger.info("not requeued: the error above would come again")
        return False
    if summary.get("stopped_by") == STOP_FILE:
        logger.info("not requeued, because the stop file was used; submit the job again to resume")
        return False
    record = folder.path / ".attempts.json"
    earlier: dict[str, Any] = read_json(record) if record.exists() else {"job": "", "steps": 0}
    idle = earlier.get("idle", 0) if earlier["job"] == job else 0
    idle = 0 if summary["steps"] > earlier["steps"] else idle + 1
    folder.path.mkdir(parents=True, exist_ok=True)
    write_json(record, {"job": job, "steps": max(summary["steps"], earlier["steps"]), "idle": idle})
    if idle >= MAX_IDLE_ATTEMPTS:
        logger.info("not requeued: %d attempts in a row have saved no new step", idle)
        return False
    logger.info("requeueing, to resume after step %d", summary["steps"])
    return True
