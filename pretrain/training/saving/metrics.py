"""Metrics go to metrics.jsonl, one line a logged step, and to wandb if the recipe asks."""

import json
import logging
import math
from itertools import takewhile
from threading import Lock
from typing import Any

from data_pipeline.stored import flush_to_disk, naming, replacing
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe
from pretrain.training.saving.wandb_mirror import WandbMirror

logger = logging.getLogger(__name__)


class Metrics:
    """Opens after step `resumed_at`: later lines are dropped, since those steps come again.

    A run that starts from a `parent`'s checkpoint takes over that run's lines.
    """

    def __init__(
        self, folder: RunFolder, recipe: Recipe, resumed_at: int, parent: RunFolder | None = None
    ) -> None:
        self._path = folder.metrics_file
        self._unwritten: list[str] = []
        self._lock = Lock()
        rewinds = parent is not None and folder.metrics_file.exists()
        with replacing(self._path) as temporary, temporary.open("w") as file:
            for record in (parent or folder).logged_steps():
                if record["step"] <= resumed_at:
                    file.write(_line(record))
                elif parent is None:
                    rewinds = True
        self._size = self._path.stat().st_size
        self._wandb = None
        if recipe.log.wandb != "off":
            history = takewhile(lambda line: line["step"] <= resumed_at, folder.logged_steps())
            self._wandb = WandbMirror(folder, recipe, history, rewinds=rewinds)

    def write(self, record: dict[str, Any]) -> None:
        """A line that a full disk refuses waits in memory, so that the run can reach its save."""
        self._unwritten.append(_line(record))
        try:
            self._append()
        except OSError as error:
            if len(self._unwritten) == 1:
                logger.warning("%s: %s; its lines wait in memory", self._path, error.strerror)
        if self._wandb is not None:
            self._wandb.write(finite_or_null(record))

    def flush(self) -> None:
        """From the thread of a save, which fails if the lines cannot be stored."""
        self._append()
        flush_to_disk(self._path)

    def _append(self) -> None:
        with self._lock, naming(self._path), self._path.open("r+b") as file:
            count = len(self._unwritten)
            # This writes over whatever a failed attempt has left.
            file.seek(self._size)
            written = file.write("".join(self._unwritten[:count]).encode())
            file.flush()
            self._size += written
            del self._unwritten[:count]

    def close(self) -> None:
        if self._wandb is not None:
            self._wandb.close()


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite_or_null(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [finite_or_null(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> str:
    return json.dumps(finite_or_null(record)) + "\n"
