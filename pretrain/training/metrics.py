"""Metrics go to metrics.jsonl, one line a logged step, and to wandb if the recipe asks."""

import json
import logging
import math
import netrc
import os
import uuid
from typing import Any
from urllib.parse import urlparse

from data_pipeline.stored import flush_to_disk, read_json, write_bytes, write_json
from pretrain.recipe.layers import flatten
from pretrain.recipe.schema import Recipe
from pretrain.run_folder import RunFolder

logger = logging.getLogger(__name__)


class Metrics:
    """Opens after step `resumed_at`: later lines are dropped, since those steps come again."""

    def __init__(self, folder: RunFolder, recipe: Recipe, resumed_at: int) -> None:
        self._path, earlier = folder.metrics_file, folder.metrics()
        furthest = max((record["step"] for record in earlier), default=0)
        self._wandb = None if recipe.log.wandb == "off" else _Wandb(folder, recipe, furthest)
        kept = (_line(record) for record in earlier if record["step"] <= resumed_at)
        write_bytes(self._path, "".join(kept).encode())

    def write(self, record: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            file.write(_line(record))
        if self._wandb is not None:
            self._wandb.write(record)

    def flush(self) -> None:
        flush_to_disk(self._path)

    def close(self) -> None:
        if self._wandb is not None:
            self._wandb.close()


def finite_or_null(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: finite_or_null(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(record: dict[str, Any]) -> str:
    return json.dumps(finite_or_null(record)) + "\n"


class _Wandb:
    """One wandb run across restarts. Whatever goes wrong in it, training goes on."""

    def __init__(self, folder: RunFolder, recipe: Recipe, furthest: int) -> None:
        self._run: Any = None
        note = folder.path / "wandb.json"
        known = read_json(note) if note.exists() else {"id": uuid.uuid4().hex[:12], "sent": None}
        # wandb cannot take a step back, so steps that are repeated after a kill are not resent.
        self._sent = 0 if known["sent"] is None else max(known["sent"], furthest)
        write_json(note, known | {"sent": self._sent})
        modes: list[Any] = ["online", "offline"] if recipe.log.wandb == "online" else ["offline"]
        if modes[0] == "online" and not wandb_has_login():
            logger.warning("wandb has no login, so it logs offline; later, run `wandb sync`")
            del modes[0]
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        for mode in modes:
            try:
                import wandb

                self._run = wandb.init(
                    project=recipe.log.project,
                    name=f"{recipe.name}-{recipe.size}",
                    id=known["id"],
                    resume="allow" if mode == "online" else None,
                    dir=folder.path,
                    mode=mode,
                    config=recipe.model_dump(mode="json"),
                    settings=wandb.Settings(init_timeout=60, console="off", silent=True),
                )
                return
            except Exception as error:
                logger.warning("wandb did not start %s (%s); metrics.jsonl has it all", mode, error)

    def write(self, record: dict[str, Any]) -> None:
        if self._run is None or record["step"] <= self._sent:
            return
        # FLOP counts overflow wandb's integers.
        values = {key: float(value) for key, value in flatten(record).items() if key != "step"}
        try:
            self._run.log(values, step=record["step"], commit=True)
        except Exception as error:
            logger.warning("wandb failed (%s); metrics.jsonl has it all", error)
            self._run = None

    def close(self) -> None:
        try:
            if self._run is not None:
                self._run.finish()
        except Exception as error:
            logger.warning("wandb did not finish (%s); metrics.jsonl has it all", error)


def wandb_has_login() -> bool:
    """Asking wandb would make it prompt, and wait."""
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
