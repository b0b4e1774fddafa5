"""Locks that also hold on a file system without `flock`, and that a dead process loses.

The kernel's `flock` ends with its process, but some file systems lack it, and on others it does
not reach across machines. A lease, which is a file that its holder keeps touching, works on all.
"""

import errno
import fcntl
import logging
import os
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from data_pipeline.console import USER_ERROR
from data_pipeline.errors import UserError

logger = logging.getLogger(__name__)

# A lease that is not renewed for this long has expired. All holders must agree on it.
LEASE_SECONDS = 30.0
RENEWAL_SECONDS = 1.0
LOCK_WAIT_SECONDS = 5
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class InUseError(UserError):
    """Another live job holds the folder."""


def lock_on(path: Path) -> BaseFileLock:
    """Return a lock to wait for: the kernel's where the folder has one, and otherwise a lease."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent, prefix=f"{path.name}.") as probe:
        return FileLock(path) if _flock(probe, fcntl.LOCK_EX) else _lease(path)


@contextmanager
def job_lock(path: Path) -> Iterator[None]:
    """Hold a folder for a whole job with both kinds of lock, or raise InUseError.

    The file names its holder. `FileLock` cannot hold it, because that fails where `flock` does.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        if _take_flock(file, path) and _local_holder(path) is not None:
            # The kernel has just shown that the last holder is dead.
            _lease_file(path).unlink(missing_ok=True)
        lease = _lease(path, on_loss=_give_way)
        _take_lease(lease, path)
        try:
            job = os.environ.get("SLURM_JOB_ID")
            holder = f"process {os.getpid()} on {socket.gethostname()}"
            file.truncate(0)
            file.write(f"{holder} (job {job})" if job else holder)
            file.flush()
            os.fsync(file.fileno())
            yield
        finally:
            lease.release()


def is_held(path: Path) -> bool:
    """Say whether a job has this `job_lock`. One that died elsewhere has until its lease ends."""
    try:
        file = path.open()
    except OSError:
        return False
    process = _local_holder(path)
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            may_be_alive = process is None
        except BlockingIOError:
            return True
        except OSError:
            may_be_alive = process is None or Path("/proc", str(process)).exists()
    renewed = _last_renewal(path)
    return may_be_alive and renewed is not None and time.time() - renewed < LEASE_SECONDS


def _flock(file: IO[Any], operation: int) -> bool:
    """Return False if the file system has no `flock`."""
    try:
        fcntl.flock(file, operation)
    except OSError as error:
        if error.errno not in NO_FLOCK:
            raise
        return False
    return True


def _take_flock(file: IO[Any], path: Path) -> bool:
    deadline = time.monotonic() + LOCK_WAIT_SECONDS
    while True:
        try:
            return _flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise _in_use(path) from None
            time.sleep(0.2)


def _lease_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _lease(path: Path, on_loss: Callable[[LeaseCompromise], None] | None = None) -> SoftFileLease:
    return SoftFileLease(
        _lease_file(path),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=on_loss,
    )


def _take_lease(lease: SoftFileLease, path: Path) -> None:
    """Refuse a holder that renews its lease, and wait for the lease of any other to expire."""
    renewed = _last_renewal(path)
    while True:
        try:
            lease.acquire(timeout=LOCK_WAIT_SECONDS)
            return
        except Timeout:
            if _last_renewal(path) not in (renewed, None):
                raise _in_use(path) from None
        logger.info("the last job in %s gives no sign of life; waiting for its lease", path.parent)


def _last_renewal(path: Path) -> float | None:
    try:
        # Opening the file makes NFS ask its server.
        with _lease_file(path).open() as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def _local_holder(path: Path) -> int | None:
    """Return the process that took the lock last, if it ran on this machine."""
    named = re.match(r"process (\d+) on (\S+)", path.read_text())
    return int(named[1]) if named and named[2] == socket.gethostname() else None


def _in_use(path: Path) -> InUseError:
    return InUseError(
        f"{path.parent} is in use by {path.read_text() or 'another job'}; "
        "stop that job, or choose another --out"
    )


def _give_way(loss: LeaseCompromise) -> None:
    """Exit from the lease's thread. An orderly stop would write into the other job's files."""
    if loss.reason == "refresh-failed":
        logger.warning(
            "cannot renew %s (%s); start no other job in its folder", loss.lock_file, loss.error
        )
        return
    logger.error(
        "%s was removed, or another job took it while this one was suspended; this one ends "
        "without saving, and the same command resumes the run once the folder is free",
        loss.lock_file,
    )
    os._exit(USER_ERROR)
