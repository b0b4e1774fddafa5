"""What a run's lock files say of the job that holds them. The trainer takes the lock."""

import fcntl
import os
import re
import socket
import time
from pathlib import Path

from data_pipeline.locking import LEASE_SECONDS, lease_file


def this_job() -> str:
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    job = os.environ.get("SLURM_JOB_ID")
    return f"{holder} (job {job})" if job else holder


def local_holder(lock_file: Path) -> int | None:
    """The process that took the lock last, if it ran on this machine."""
    named = re.match(r"process (\d+) on (\S+)", lock_file.read_text())
    return int(named[1]) if named and named[2] == socket.gethostname() else None


def last_renewal(lock_file: Path) -> float | None:
    """None if nobody has the lease."""
    try:
        # Opening the file makes NFS ask its server.
        with lease_file(lock_file).open() as file:
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return None


def is_held(lock_file: Path) -> bool:
    """A job that died on another machine counts as live until its lease expires."""
    try:
        file = lock_file.open()
    except OSError:
        return False
    process = local_holder(lock_file)
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            may_be_alive = process is None
        except BlockingIOError:
            return True
        except OSError:
            may_be_alive = process is None or Path("/proc", str(process)).exists()
    renewed = last_renewal(lock_file)
    return may_be_alive and renewed is not None and time.time() - renewed < LEASE_SECONDS
