"""What the commands that train have in common: signals, and one voice among many ranks."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from data_pipeline.errors import UserError
from pretrain.training.launch import Place, find_place
from pretrain.training.stopping import StopRequest, catching_signals

# EX_TEMPFAIL: the run saved and stopped on request, and can be resumed.
STOPPED = 75
_HEAD_START_SECONDS = 10


@contextmanager
def training_job() -> Iterator[tuple[Place, StopRequest]]:
    place = find_place()
    if place.rank:
        logging.getLogger("pretrain").setLevel(logging.ERROR)
        logging.getLogger("data_pipeline").setLevel(logging.ERROR)
    try:
        with catching_signals() as stop:
            yield place, stop
    except UserError:
        # Most mistakes are the same on all ranks. Rank 0 says it and exits, and the launcher
        # then ends the others; a rank that is still here afterwards has something of its own.
        if place.rank:
            time.sleep(_HEAD_START_SECONDS)
        raise
