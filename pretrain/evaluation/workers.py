"""The processes of one evaluation. They share its work, and agree on every error and stop.

All their talk is one kind of exchange, in which each sends a value or a failure. Whichever
exchange a process is waiting in, it therefore hears of another's failure there.
"""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.stored import append_text, fingerprint
from pretrain.ranks import Ranks, is_lost_rank

logger = logging.getLogger(__name__)
Item = TypeVar("Item")
T = TypeVar("T")
# The processes work alone for about this long, and then pool and store what they have.
ROUND_SECONDS = 30


@dataclass(frozen=True)
class Journal:
    """The finished batches of one piece of work, kept so that a stopped job resumes.

    `key` is a fingerprint of all that decides the results. A line is one round's batches.
    """

    folder: Path
    key: str

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.key}.jsonl"

    def read(self) -> dict[int, list[Any]]:
        """Return the results by batch number. A line that is cut or damaged counts as not done."""
        done: dict[int, list[Any]] = {}
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, TypeError):
                checksum, batches = json.loads(line)
                if checksum == fingerprint(batches):
                    done.update(batches)
        return done

    def add(self, results: Mapping[int, list[Any]]) -> None:
        batches = list(results.items())
        self.folder.mkdir(parents=True, exist_ok=True)
        # The line before may have been cut short by a kill.
        append_text(self._path, "\n" + json.dumps([fingerprint(batches), batches]))


class Stopped(Exception):
    """A signal has ended the evaluation. The journal has all its finished batches."""


class Failure(Exception):
    """What every process hears of an error on one of them."""


class Crash(Failure):
    """A failure whose text names no remedy."""


class Workers:
    def __init__(self, ranks: Ranks, stop_requested: Callable[[], bool]) -> None:
        self.main = ranks.main
        self._ranks = ranks
        self._stop_requested = stop_requested
        self._stopping = False

    def attempt(self, work: Callable[[], T], *, trace: bool = True) -> T | Failure:
        """All processes do the work. If it fails on one, all get that failure."""
        # A process that has failed before it got here must be heard by the enclosing attempt.
        self._exchange("enter")
        try:
            return self._agreed(work, trace)
        except Failure as heard:
            return heard

    def require(self, work: Callable[[], T]) -> T:
        """Do as `attempt` does, for work without which the command cannot go on."""
        outcome = self.attempt(work)
        if isinstance(outcome, Failure):
            raise UserError(str(outcome))
        return outcome

    def on_main(self, work: Callable[[], T]) -> T:
        """Within an attempt, do the work on the main process. Every process gets the result."""
        return self._exchange("main", work() if self.main else None)[0]

    def map(
        self,
        work: Callable[[list[Item]], Sequence[T]],
        items: Sequence[Item],
        *,
        batch: int,
        journal: Journal,
    ) -> list[T]:
        """Within an attempt, do `work` on batches of the items. JSON must hold its results.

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
                share = left[self._ranks.rank :: self._ranks.world]
                own = self._work_for_a_round(work, {number: batches[number] for number in share})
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
        self, work: Callable[[list[Item]], Sequence[T]], batches: dict[int, list[Item]]
    ) -> dict[int, list[T]]:
        """Do at least one batch, so that even a job that is stopped at once gets somewhere."""
        results = {}
        deadline = time.monotonic() + ROUND_SECONDS
        for number, batch in batches.items():
            results[number] = list(work(batch))
            if time.monotonic() > deadline or self._stop_requested():
                break
        return results

    def _agreed(self, work: Callable[[], T], trace: bool) -> T:
        try:
            result = work()
        except (Failure, Stopped):
            raise
        except Exception as error:
            # Once a process is gone, nothing can be agreed any more.
            if is_lost_rank(error):
                raise
            explained = _explanation(error)
            if trace and explained is None:
                logger.error("process %d crashed", self._ranks.rank, exc_info=True)
            self._ranks.exchange(
                Failure(explained) if explained else Crash(f"{type(error).__name__}: {error}")
            )
        self._exchange("leave")
        return result

    def _exchange(self, subject: str, value: object = None) -> list[Any]:
        messages = self._ranks.exchange((subject, value))
        if any(theirs != subject for theirs, _ in messages):
            raise Failure(
                "the processes were given different work; check that all see the same files"
            )
        return [theirs for _, theirs in messages]


def _explanation(error: Exception) -> str | None:
    """Return the text of an error that names its own cause."""
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) if isinstance(error, UserError) else None
