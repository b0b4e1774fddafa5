"""Run jobs in worker processes. A dead worker is an error, and a dead parent ends its workers."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from multiprocessing.connection import Connection

from data_pipeline.errors import UserError
from data_pipeline.job import Job
from data_pipeline.vocabulary.loading import Vocabulary


def run_jobs(jobs: Sequence[Job], vocabulary: Vocabulary, workers: int) -> Iterator[Job]:
    """Yields each job as it finishes."""
    workers = min(workers, len(jobs))
    if workers <= 1:
        for job in jobs:
            job.run(vocabulary)
            yield job
        return
    # Forking is unsafe once Arrow or a tokenizer has started threads.
    context = multiprocessing.get_context("spawn")
    packed = pickle.dumps(vocabulary)
    lifeline, held_by_parent = context.Pipe(duplex=False)
    with (
        ProcessPoolExecutor(workers, context, _start, (lifeline,)) as pool,
        lifeline,
        held_by_parent,
    ):
        try:
            futures = {pool.submit(_run, job, packed): job for job in jobs}
            for future in as_completed(futures):
                future.result()
                yield futures[future]
            pool.shutdown()
        except BrokenProcessPool:
            raise UserError(
                "a worker died, perhaps for lack of memory; finished tasks are kept, so run the "
                "command again, with fewer --workers if it recurs"
            ) from None


def _start(lifeline: Connection) -> None:
    def exit_with_parent() -> None:
        lifeline.poll(None)
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    # The tokenizers build millions of small objects that hold no cycles.
    gc.set_threshold(10**6)


@cache
def _unpacked(vocabulary: bytes) -> Vocabulary:
    return pickle.loads(vocabulary)


def _run(job: Job, vocabulary: bytes) -> None:
    job.run(_unpacked(vocabulary))
