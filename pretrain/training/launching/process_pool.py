"""Several processes that do the same work, and share it through the runs' locks."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence

from data_pipeline.console import Parser, cores, run_command
from data_pipeline.errors import UserError
from pretrain.training.launching.stopping import STOPPED, catching_signals

# A part of a command, which gives its exit status.
Work = Callable[[], int | None]

# These name each run as its turn comes. The steps of several runs could not be told apart.
_HEARD = ("pretrain.training.local_sweep", "pretrain.experiments.sweep_evaluations")
_POLL_SECONDS = 0.2


def at_once(works: Sequence[Work], jobs: int) -> int:
    """Have each process do the works in turn. Return the status of the first failure, or 0."""
    threads = max(1, cores() // jobs)
    context = multiprocessing.get_context("spawn")
    processes = [context.Process(target=_in_turn, args=(works, threads)) for _ in range(jobs)]
    with catching_signals() as stop:
        for process in processes:
            process.start()
        while running := [process for process in processes if process.is_alive()]:
            if stop.pending():
                # Again and again, since one that has just ended a piece of work begins the next.
                for process in running:
                    process.terminate()
            running[0].join(_POLL_SECONDS)
    if stop.pending():
        return STOPPED
    failures = [process.exitcode for process in processes if process.exitcode]
    if failures and min(failures) < 0:
        raise UserError(
            f"a process died of {signal.Signals(-min(failures)).name}; if memory ran out, repeat "
            "the command with fewer --jobs, and it resumes"
        )
    return failures[0] if failures else 0


def _stop_with_parent() -> None:
    """A parent that is killed cannot pass a signal on, so the worker sends itself one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    while True:
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(_POLL_SECONDS)


def _in_turn(works: Sequence[Work], threads: int) -> None:
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    os.environ["OMP_NUM_THREADS"] = str(threads)

    def handler(_: object) -> int:
        for package in ("data_pipeline", "pretrain"):
            logging.getLogger(package).setLevel(logging.WARNING)
        for name in _HEARD:
            logging.getLogger(name).setLevel(logging.INFO)
        for work in works:
            if status := work():
                return status
        return 0

    parser = Parser()
    parser.set_defaults(handler=handler)
    raise SystemExit(run_command(parser, []))
