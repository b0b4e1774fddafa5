"""Locks that also hold on a file system without `flock`, and that a dead process loses."""

import errno
import fcntl
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease

# A lease that is not renewed for this long has expired. All holders must agree on it.
LEASE_SECONDS = 30.0
RENEWAL_SECONDS = 1.0
NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def lease_file(lock_file: Path) -> Path:
    return lock_file.with_name(f"{lock_file.name}.lease")


def lease_on(
    lock_file: Path, on_loss: Callable[[LeaseCompromise], None] | None = None
) -> SoftFileLease:
    """A file that its holder keeps touching. A dead process of this machine loses it at once."""
    return SoftFileLease(
        lease_file(lock_file),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=RENEWAL_SECONDS,
        on_compromise=on_loss,
    )


def lock_on(path: Path) -> BaseFileLock:
    """The kernel's lock where the folder has one, and otherwise a lease."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent, prefix=f"{path.name}.") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in NO_FLOCK:
                raise
            return lease_on(path)
    return FileLock(path)
