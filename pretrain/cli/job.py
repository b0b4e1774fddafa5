"""What training and evaluating commands share: signals, and one voice among many ranks."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_pipeline.console import USER_ERROR
from data_pipeline.errors import UserError
from pretrain.training.launching.launch import Place, find_place
from pretrain.training.launching.stopping import StopRequest, catching_signals

_HEAD_START_SECONDS = 10


@contextmanager
def training_job(*, is_command: bool = True) -> Iterator[tuple[Place, StopRequest]]:
    place = find_place()
    if place.rank:
        logging.getLogger("pretrain").setLevel(logging.ERROR)
        logging.getLogger("data_pipeline").setLevel(logging.ERROR)
    with catching_signals(is_command=is_command) as stop:
        try:
            yield place, stop
        except UserError:
            # Most mistakes are the same on all ranks. Rank 0 says it and exits, and the launcher
            # then signals the others. A rank that is left waiting has something of its own to say.
            deadline = time.monotonic() + _HEAD_START_SECONDS
            while is_command and place.rank and time.monotonic() < deadline:
                if stop.pending():
                    raise SystemExit(USER_ERROR) from None
                time.sleep(0.05)
            raise
