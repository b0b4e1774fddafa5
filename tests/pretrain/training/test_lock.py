"""The lock of a run's folder, on file systems whose `flock` is missing or stops at one machine."""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys

import pytest

from data_pipeline import locking, prepare
from data_pipeline.locking import InUseError, is_held, job_lock
from pretrain.formats.run_folder import RunFolder
from tests.support import file_contents

LEASE_SECONDS = 0.8
HOLD = f"""
import fcntl, pathlib, sys
from data_pipeline import locking
locking.LEASE_SECONDS, locking.RENEWAL_SECONDS = {LEASE_SECONDS}, 0.02
locking._take_flock = lambda file, path: False
with locking.job_lock(pathlib.Path(sys.argv[1], ".lock")):
    print(flush=True)
    sys.stdin.read()
"""


def refuse_flock(monkeypatch, number):
    def flock(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture
def holder(tmp_path, monkeypatch):
    """A live job in `tmp_path`, whose `flock` this process does not see."""
    monkeypatch.setattr(locking, "LEASE_SECONDS", LEASE_SECONDS)
    monkeypatch.setattr(locking, "RENEWAL_SECONDS", 0.02)
    monkeypatch.setattr(locking, "LOCK_WAIT_SECONDS", 0.2)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], text=True, **pipes) as process:
        assert process.stdout.readline(), process.stderr.read()
        yield process
        process.kill()


@pytest.mark.slow
def test_without_flock_a_second_job_is_refused_until_the_first_is_dead(
    tmp_path, holder, monkeypatch
):
    run = RunFolder(tmp_path)
    for number in locking.NO_FLOCK:
        refuse_flock(monkeypatch, number)
        assert is_held(run.lock_file)
        with pytest.raises(InUseError, match=f"process {holder.pid} on"), job_lock(run.lock_file):
            pass
    holder.kill()
    holder.wait()
    assert not is_held(run.lock_file)
    with job_lock(run.lock_file):
        assert is_held(run.lock_file)
    assert not is_held(run.lock_file)


@pytest.mark.slow
def test_a_job_on_another_machine_keeps_the_folder_only_while_it_renews_its_claim(
    tmp_path, holder, monkeypatch
):
    run = RunFolder(tmp_path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another-machine")
    assert is_held(run.lock_file)
    with pytest.raises(InUseError), job_lock(run.lock_file):
        pass
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    with job_lock(run.lock_file):
        holder.send_signal(signal.SIGCONT)
        assert holder.wait(30) == 2
        assert "another job took it" in holder.stderr.read()
        assert f"process {os.getpid()} on" in run.lock_file.read_text()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_data_is_prepared_without_flock(tmp_path, book, tokenizer, packed, monkeypatch, number):
    refuse_flock(monkeypatch, number)
    for share in (0, 1):
        prepare([book], tmp_path, tokenizer, task_bytes=50_000, task=(share, 2))
    assert file_contents(tmp_path, "*/*.arrow") == file_contents(packed, "*/*.arrow")
