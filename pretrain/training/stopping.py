"""Requests to stop. A signal only raises a flag, and the loop acts on it between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

STOP_FILE = "the stop file"
SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)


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


@contextmanager
def catching_signals() -> Iterator[StopRequest]:
    """Enter this before importing torch: until then, USR1 would end the process.

    A repeated signal changes nothing, because launchers pass on what the terminal also sends.
    """
    request = StopRequest()
    earlier = {number: signal.signal(number, request.on_signal) for number in SIGNALS}
    try:
        yield request
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
