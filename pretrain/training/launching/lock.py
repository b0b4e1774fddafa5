"""One job at a time writes a run folder.

A job takes two locks. The kernel's `flock` ends with its process, but some file systems lack it,
and on others it does not reach across machines. A lease works on all of them.
"""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TextIO

from filelock import LeaseCompromise, SoftFileLease, Timeout

from data_pipeline.console import USER_ERROR
from data_pipeline.errors import UserError
from data_pipeline.locking import LEASE_SECONDS, NO_FLOCK, lease_file, lease_on
from pretrain.formats.run_folder import RunFolder
from pretrain.formats.run_lock import last_renewal, local_holder, this_job

logger = logging.getLogger(__name__)

LOCK_WAIT_SECONDS = 5


class InUseError(UserError):
    """Another live job holds the folder."""


@contextmanager
def locked(folder: RunFolder) -> Iterator[None]:
    """The lock file names its holder. `filelock` would empty it at each attempt to take it."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.lock_file.open("a+") as file:
        if _take_flock(file, folder) and local_holder(folder.lock_file) is not None:
            # The kernel has just shown that the last holder is dead.
            lease_file(folder.lock_file).unlink(missing_ok=True)
        lease = lease_on(folder.lock_file, on_loss=partial(_give_way, folder))
        _take_lease(lease, folder)
        try:
            file.truncate(0)
            file.write(this_job())
            file.flush()
            os.fsync(file.fileno())
            yield
        finally:
            lease.release()


def _in_use(folder: RunFolder) -> InUseError:
    return InUseError(
        f"{folder.path} is in use by {folder.lock_file.read_text() or 'another job'}; "
        "stop that job, or choose another --out"
    )


def _take_flock(file: TextIO, folder: RunFolder) -> bool:
    """False if the file system has none."""
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise _in_use(folder) from None
            time.sleep(0.2)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            return False


def _take_lease(lease: SoftFileLease, folder: RunFolder) -> None:
    """A holder that renews its lease is alive. One that does not is waited out."""
    renewed = last_renewal(folder.lock_file)
    announced = False
    while True:
        try:
            lease.acquire(timeout=LOCK_WAIT_SECONDS)
            return
        except Timeout:
            if last_renewal(folder.lock_file) not in (renewed, None):
                raise _in_use(folder) from None
        if not announced:
            logger.info(
                "the last job in %s gives no sign of life; its claim expires within %d s",
                folder.path,
                LEASE_SECONDS,
            )
            announced = True


def _give_way(folder: RunFolder, loss: LeaseCompromise) -> None:
    """In the lease's thread. An orderly stop would write into the other job's files."""
    if loss.reason == "refresh-failed":
        logger.warning(
            "cannot renew the claim on %s (%s); start no other job in it", folder.path, loss.error
        )
        return
    logger.error(
        "%s was removed, or another job took it while this one was suspended; this one ends "
        "without saving, and the same command resumes the run once the folder is free",
        loss.lock_file,
    )
    os._exit(USER_ERROR)
