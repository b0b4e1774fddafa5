"""One job at a time writes a run folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_pipeline.errors import UserError
from pretrain.run_folder import RunFolder

logger = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 5


class InUseError(UserError):
    """Another live job holds the folder."""


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The kernel drops this lock when its process dies, so a dead job never blocks a restart."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock_file.open("a+") as file:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() < deadline:
                    time.sleep(0.2)
                    continue
                raise InUseError(
                    f"{folder.path} is in use by {folder.lock_file.read_text() or 'another job'}; "
                    "stop that job, or choose another --out"
                ) from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
                logger.warning("%s cannot be locked; make sure no other job uses it", folder.path)
            break
        job = os.environ.get("SLURM_JOB_ID")
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}" + f" (job {job})" * bool(job))
        file.flush()
        yield
