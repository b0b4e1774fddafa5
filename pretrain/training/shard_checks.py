"""Checking shards before their first use. The ranks share the work, and do it in threads."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np

from pretrain.data.batches import Rows, Shard
from pretrain.draws import Ints
from pretrain.planning.schedule import Step
from pretrain.ranks import Ranks

logger = logging.getLogger(__name__)

STEPS_AHEAD = 8
# A longer wait for shards is announced.
QUIET_SECONDS = 5
_THREADS = 4


class _Round(NamedTuple):
    """The shards that all ranks are checking, and this rank's share of that work."""

    shards: list[Shard]
    own: list[Future[None]]


class ShardChecks:
    """All ranks make the same calls, and a damaged shard is an error on all of them."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._threads = ThreadPoolExecutor(_THREADS, "shards")
        self._rounds: deque[_Round] = deque()
        self._assigned: set[Shard] = set()

    def require(self, rows: Rows, numbers: Ints) -> None:
        """Return once the shards under these rows are known to be sound."""
        self._begin(rows, numbers)
        while self._rounds:
            self._finish_oldest()

    def require_in_place(self) -> None:
        """Check sizes before a validation, in which a rank could not report a truncated shard."""
        in_order = sorted(self._assigned, key=lambda shard: shard.split.path(shard.number))
        share = in_order[self._ranks.rank :: self._ranks.world]

        def check() -> None:
            for shard in share:
                shard.split.check_size(shard.number)

        self._ranks.each(check)

    def ahead(self, rows: Rows, steps: Iterable[Step], batch_size: int) -> Iterator[Step]:
        """Yield each step once its shards are sound. Later ones are checked meanwhile."""
        waiting: deque[Step] = deque()

        def release() -> Step:
            # A call of `require` may have finished this step's round already.
            while len(self._rounds) >= len(waiting):
                self._finish_oldest()
            return waiting.popleft()

        for step in steps:
            self._begin(rows, (step.number - 1) * batch_size + np.arange(batch_size))
            waiting.append(step)
            if len(waiting) > STEPS_AHEAD:
                yield release()
        while waiting:
            yield release()

    def _begin(self, rows: Rows, numbers: Ints) -> None:
        shards = []
        if not rows.shards <= self._assigned:
            shards = [shard for shard in rows.shards_under(numbers) if shard not in self._assigned]
        share = shards[self._ranks.rank :: self._ranks.world]
        own = [self._threads.submit(shard.split.check, shard.number) for shard in share]
        self._assigned.update(shards)
        self._rounds.append(_Round(shards, own))

    def _finish_oldest(self) -> None:
        shards, own = self._rounds.popleft()
        if wait(own, timeout=QUIET_SECONDS).not_done:
            logger.info(
                "waiting for the checksums of %d shards; a job reads each shard once for this",
                len(shards),
            )
        if shards:
            self._ranks.each(lambda: [future.result() for future in own])
        for shard in shards:
            shard.split.sound.add(shard.number)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
