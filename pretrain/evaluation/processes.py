"""The processes of one evaluation. They share its work, and agree on every error and stop.

All their talk is one kind of exchange, in which each sends a value or a failure. Whichever
exchange a process is waiting in, it therefore hears of another's failure there.
"""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from pretrain.evaluation.journal import Journal

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
T = TypeVar("T")

# The processes work alone for about this long, and then pool and store what they have.
ROUND_SECONDS = 30


class Stopped(Exception):
    """A signal has ended the evaluation. The journal has all its finished batches."""


@dataclass(frozen=True)
class Failure:
    """`expected` is that the text already names the cause and the remedy."""

    text: str
    expected: bool


class _HeardOfFailure(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Processes:
    """Several need a process group, which the caller has started."""

    def __init__(self, rank: int, world: int, stop_requested: Callable[[], bool]) -> None:
        self.main = rank == 0
        self._rank = rank
        self._world = world
        self._stop_requested = stop_requested
        self._stopping = False
        self._exchanging = False

    def attempt(self, work: Callable[[], T], *, trace: bool = True) -> T | Failure:
        """All processes do the work. If it fails on one, all get that failure."""
        # A process that has failed before it got here must be heard by the enclosing attempt.
        self._exchange("enter")
        try:
            return self._agreed(work, trace)
        except _HeardOfFailure as heard:
            return heard.failure

    def require(self, work: Callable[[], T]) -> T:
        """As `attempt`, for work without which the command cannot go on."""
        outcome = self.attempt(work)
        if isinstance(outcome, Failure):
            raise UserError(outcome.text)
        return outcome

    def on_main(self, work: Callable[[], T]) -> T:
        """Within an attempt. Every process gets the result."""
        return self._exchange("main", work() if self.main else None)[0]

    def map(
        self,
        work: Callable[[list[Item]], Sequence[T]],
        items: Sequence[Item],
        *,
        batch: int,
        journal: Journal,
    ) -> list[T]:
        """Within an attempt: `work` on batches of the items, with results that JSON can hold.

        Every process gets all results, in order. The batches are the same on any number of them.
        """
        batches = [list(items[start : start + batch]) for start in range(0, len(items), batch)]
        done = self.on_main(journal.read)
        if done:
            logger.info("%d of %d batches were done before, and are kept", len(done), len(batches))
        with progress("batch", len(batches), len(done), transient=True) as show:
            while left := [number for number in range(len(batches)) if number not in done]:
                if self._stopping:
                    raise Stopped
                own = self._work_for_a_round(work, batches, left[self._rank :: self._world])
                reports = self._exchange(journal.key, (own, self._stop_requested()))
                found: dict[int, list[Any]] = {}
                for theirs, _ in reports:
                    found |= theirs
                if self.main:
                    journal.add(found)
                done |= found
                self._stopping = any(stop for _, stop in reports)
                show(len(done), "")
        return [result for number in range(len(batches)) for result in done[number]]

    def _work_for_a_round(
        self,
        work: Callable[[list[Item]], Sequence[T]],
        batches: Sequence[list[Item]],
        numbers: Sequence[int],
    ) -> dict[int, list[T]]:
        """At least one batch, so that even a job that is stopped at once gets somewhere."""
        results = {}
        deadline = time.monotonic() + ROUND_SECONDS
        for number in numbers:
            results[number] = list(work(batches[number]))
            if time.monotonic() > deadline or self._stop_requested():
                break
        return results

    def _agreed(self, work: Callable[[], T], trace: bool) -> T:
        try:
            result = work()
        except (_HeardOfFailure, Stopped):
            raise
        except Exception as error:
            if self._exchanging:
                # A process is gone, so nothing can be agreed any more.
                raise
            failure = _failure_of(error)
            if trace and not failure.expected:
                logger.error("process %d crashed", self._rank, exc_info=True)
            raise _HeardOfFailure(_first_failure(self._gather(failure)) or failure) from None
        self._exchange("leave")
        return result

    def _exchange(self, subject: str, value: object = None) -> list[Any]:
        messages = self._gather((subject, value))
        if failure := _first_failure(messages):
            raise _HeardOfFailure(failure)
        if any(theirs != subject for theirs, _ in messages):
            text = "the processes were given different work; check that all see the same files"
            raise _HeardOfFailure(Failure(text, expected=True))
        return [theirs for _, theirs in messages]

    def _gather(self, message: object) -> list[Any]:
        if self._world == 1:
            return [message]
        from accelerate import PartialState
        from accelerate.utils import gather_object

        self._exchanging = True
        # With cpu=True, accelerate takes the running group and leaves the device as it is.
        PartialState(cpu=True)
        messages = gather_object([message])
        self._exchanging = False
        return messages


def _failure_of(error: Exception) -> Failure:
    if isinstance(error, UserError):
        return Failure(str(error), expected=True)
    if isinstance(error, OSError) and error.filename:
        return Failure(f"{error.filename}: {error.strerror}", expected=True)
    return Failure(f"{type(error).__name__}: {error}", expected=False)


def _first_failure(messages: Sequence[object]) -> Failure | None:
    return next((message for message in messages if isinstance(message, Failure)), None)
