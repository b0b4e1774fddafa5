"""Metrics go to metrics.jsonl, one line a logged step, and to wandb if the recipe asks."""

import json
import math
from typing import Any

from data_pipeline.stored import flush_to_disk, write_bytes
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.schema import Recipe
from pretrain.training.wandb_mirror import WandbMirror


class Metrics:
    """Opens after step `resumed_at`: later lines are dropped, since those steps come again.

    A run that starts from a `parent`'s checkpoint takes over that run's lines.
    """

    def __init__(
        self, folder: RunFolder, recipe: Recipe, resumed_at: int, parent: RunFolder | None = None
    ) -> None:
        self._path = folder.metrics_file
        earlier = folder.metrics()
        kept = [record for record in earlier if record["step"] <= resumed_at]
        rewinds = len(kept) < len(earlier)
        if parent is not None:
            kept = [record for record in parent.metrics() if record["step"] <= resumed_at]
        self._wandb = None
        if recipe.log.wandb != "off":
            self._wandb = WandbMirror(folder, recipe, kept, rewinds=rewinds)
        write_bytes(self._path, "".join(map(_line, kept)).encode())

    def write(self, record: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(_line(record))
        if self._wandb is not None:
            self._wandb.write(finite_or_null(record))

    def flush(self) -> None:
        flush_to_disk(self._path)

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
