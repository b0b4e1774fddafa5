"""Stopping a job on request, and requeueing it.

A signal only raises a flag, and the loop acts on it between steps.
"""

import atexit
import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from data_pipeline.console import USER_ERROR
from data_pipeline.stored import read_json, write_json
from pretrain.formats.run_folder import RunFolder

logger = logging.getLogger(__name__)

STOP_FILE = "the stop file"
# EX_TEMPFAIL: the run saved and stopped on request, and can be resumed.
STOPPED = 75
SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
INTERRUPTED = 130

# Wrappers such as `timeout` pass on a Ctrl-C that the terminal has also sent.
_ECHO_SECONDS = 0.1
_SHOW_CURSOR = b"\x1b[?25h\n"

MAX_IDLE_ATTEMPTS = 3


class StopRequest:
    def __init__(self) -> None:
        self.reason: str | None = None
        self.file: Path | None = None

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self.reason = self.reason or signal.Signals(number).name

    def pending(self) -> bool:
        """A stop file is used up, so that the same command can resume the run."""
        if self.reason is None and self.file is not None and self.file.exists():
            self.file.unlink(missing_ok=True)
            self.reason = STOP_FILE
        return self.reason is not None


def _release_signals() -> None:
    """Let TERM end a forked child, or a library would wait for its workers for ever."""
    handler = signal.getsignal(signal.SIGTERM)
    if isinstance(getattr(handler, "__self__", None), StopRequest):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # Or one Ctrl-C would be counted once for each process.
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_release_signals)


@contextmanager
def catching_signals(*, is_command: bool = True) -> Iterator[StopRequest]:
    """Enter this before importing torch: until then, USR1 would end the process.

    A repeated USR1 or TERM changes nothing, because Slurm and launchers both send them. The process
    of a command ends soon afterwards. Any other gets all its handlers back.
    """
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        # Python gives signals to the main thread alone. The stop file still works.
        yield request
        return
    earlier = {number: signal.signal(number, request.on_signal) for number in SIGNALS}
    try:
        with _exiting_at_second_ctrl_c():
            yield request
    finally:
        if is_command:
            # Once one rank has exited, srun sends TERM to the others. Dying of it on the way out
            # would replace their exit status, which decides whether the job is requeued.
            atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)
            atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)
            if request.reason is not None:
                earlier = {signal.SIGINT: earlier[signal.SIGINT]}
        for number, handler in earlier.items():
            signal.signal(number, handler)


@contextmanager
def _exiting_at_second_ctrl_c() -> Iterator[None]:
    """A thread counts them, because no Python handler runs while a collective is stuck."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier = signal.set_wakeup_fd(writer)
    threading.Thread(target=_count_interrupts, args=(reader,), daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier)
        os.close(writer)


def _count_interrupts(reader: int) -> None:
    first: float | None = None
    with open(reader, "rb", buffering=0) as signals:
        while number := signals.read(1):
            if number[0] != signal.SIGINT:
                continue
            if first is None:
                first = time.monotonic()
                logger.info("stopping; a second Ctrl-C exits at once, without saving")
            elif time.monotonic() - first > _ECHO_SECONDS:
                if os.isatty(2):
                    os.write(2, _SHOW_CURSOR)
                os.write(2, b"interrupted; the same command resumes from what was last saved\n")
                os._exit(INTERRUPTED)


def should_requeue(folder: RunFolder, job: str, status: int) -> bool:
    """Requeue a Slurm job unless the user is needed, or its attempts keep saving no new step."""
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
