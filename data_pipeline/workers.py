"""Run jobs in worker processes. A dead worker is an error, and a dead parent ends its workers."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, MutableSequence, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.job import Job
from data_pipeline.vocabulary.loading import Vocabulary

# In a worker: the bytes of text that each job has read, shared with the parent.
_read: MutableSequence[int]


def run_jobs(
    jobs: Sequence[Job], vocabulary: Vocabulary, workers: int, show: Callable[[int, int], None]
) -> None:
    """Run the jobs, and call `show(finished jobs, bytes of text)` as the work goes on."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        _run_here(jobs, vocabulary, show)
        return
    try:
        _run_in_pool(jobs, pickle.dumps(vocabulary), workers, show)
    except BrokenProcessPool:
        raise UserError(
            "a worker died, perhaps for lack of memory; finished tasks are kept, so run the "
            "command again, with fewer --workers if it recurs"
        ) from None


def _run_here(
    jobs: Sequence[Job], vocabulary: Vocabulary, show: Callable[[int, int], None]
) -> None:
    read = [0] * len(jobs)

    def note(index: int, size: int) -> None:
        read[index] = size
        show(index, sum(read))

    for index, job in enumerate(jobs):
        job.run(vocabulary, partial(note, index))
    show(len(jobs), sum(read))


def _run_in_pool(
    jobs: Sequence[Job], vocabulary: bytes, workers: int, show: Callable[[int, int], None]
) -> None:
    # Forking is unsafe once Arrow or a tokenizer has started threads.
    context = multiprocessing.get_context("spawn")
    # No lock guards the counts, since a killed worker would never release it.
    read = context.RawArray("q", len(jobs))
    lifeline, held_by_parent = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(
        max_workers=workers, mp_context=context, initializer=_start, initargs=(lifeline, read)
    )
    with pool, lifeline, held_by_parent:
        pending = {pool.submit(_run, index, job, vocabulary) for index, job in enumerate(jobs)}
        while pending:
            ended, pending = wait(pending, timeout=0.5, return_when=FIRST_EXCEPTION)
            for future in ended:
                future.result()  # Raises what the job raised.
            show(len(jobs) - len(pending), sum(read))
        pool.shutdown()


def _start(lifeline: Connection, read: Any) -> None:
    global _read
    _read = read

    def exit_with_parent() -> None:
        lifeline.poll(timeout=None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # Reading and tokenizing build millions of small objects that hold no cycles.
    gc.set_threshold(10**6)


@cache
def _unpacked(vocabulary: bytes) -> Vocabulary:
    return pickle.loads(vocabulary)


def _run(index: int, job: Job, vocabulary: bytes) -> None:
    def note(size: int) -> None:
        _read[index] = size

    job.run(_unpacked(vocabulary), note)
