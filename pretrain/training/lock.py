"""One job at a time writes a run folder."""

import errno
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from data_pipeline.errors import UserError
from pretrain.formats.run_folder import RunFolder

logger = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 5


class InUseError(UserError):
    """Another live job holds the folder."""


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The kernel drops this lock when its process dies, so a dead job never blocks a restart.

    The file names its holder. `filelock` would empty it at each attempt to take the lock.
    """
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock_file.open("a+") as file:
        _acquire(file, folder)
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        if job := os.environ.get("SLURM_JOB_ID"):
            holder += f" (job {job})"
        file.truncate(0)
        file.write(holder)
        file.flush()
        yield


def _acquire(file: TextIO, folder: RunFolder) -> None:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise InUseError(
                    f"{folder.path} is in use by {folder.lock_file.read_text() or 'another job'}; "
                    "stop that job, or choose another --out"
                ) from None
            time.sleep(0.2)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            logger.warning("%s cannot be locked; make sure no other job uses it", folder.path)
            return
