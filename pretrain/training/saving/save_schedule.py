"""When a run saves, and what it does about a save that fails."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pretrain.formats.checkpoint import Index, Ledger
from pretrain.recipe.schema import CheckpointSettings
from pretrain.training.saving.saver import SaveError, Saver
from pretrain.training.step.partition import Sharded

logger = logging.getLogger(__name__)

MOST_FAILURES_IN_A_ROW = 3


@dataclass
class SaveSchedule:
    """All ranks make the same calls. `index()` describes the run as it is now."""

    saver: Saver
    settings: CheckpointSettings
    index: Callable[[], Index]
    state: Mapping[str, Sharded]
    on_saved: Callable[[Ledger], None]

    def __post_init__(self) -> None:
        self._saved_step = self.index().ledger.step
        self._begun_at = time.monotonic()
        self._failures = 0

    def is_overdue(self) -> bool:
        """By this rank's clock."""
        interval = 60 * self.settings.every_minutes
        return interval > 0 and time.monotonic() - self._begun_at >= interval

    def after_step(self, number: int, *, overdue: bool) -> None:
        every = self.settings.every_steps
        due = overdue or (every > 0 and number % every == 0)
        self._advance(wait=due)
        must_retry = self._failures > 0 and not self.saver.busy
        if (due or must_retry) and number != self._saved_step:
            self._begin()

    def wait(self) -> None:
        """For the save in flight."""
        self._advance(wait=True)

    def save_now(self) -> None:
        """Return once the present state is in a committed checkpoint."""
        self.wait()
        while self._saved_step != self.index().ledger.step:
            self._begin()
            self.wait()

    def close(self) -> None:
        self.saver.close()

    def _begin(self) -> None:
        self.saver.begin(self.index(), self.state)
        self._begun_at = time.monotonic()

    def _advance(self, *, wait: bool) -> None:
        try:
            saved = self.saver.advance(wait=wait)
        except SaveError as error:
            self._failures += 1
            if self._failures >= MOST_FAILURES_IN_A_ROW:
                raise
            logger.warning("%s. The earlier checkpoints are kept, and it is tried again", error)
            return
        if saved is not None:
            self._failures = 0
            self._saved_step = saved.ledger.step
            self.on_saved(saved.ledger)
