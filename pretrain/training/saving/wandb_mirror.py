"""A copy of metrics.jsonl in wandb. Whatever goes wrong in it, training goes on."""

import logging
import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from queue import SimpleQueue
from threading import Event, Thread
from typing import Any, Literal

from data_pipeline.errors import UserError
from data_pipeline.stored import read_json, write_json
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import flatten
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)

START_SECONDS = 30
FINISH_SECONDS = 30
# For wandb to act on its own time limits, before it is left behind.
_GRACE_SECONDS = 10

Record = dict[str, Any]
Mode = Literal["online", "offline"]


def _keep_wandb_quiet() -> None:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Otherwise a login asks the server for the user's name, only to print it.
    os.environ.setdefault("WANDB_SILENT", "true")


def wandb_has_login() -> bool:
    """Look for a login to whichever host wandb is set to, without prompting or connecting."""
    _keep_wandb_quiet()
    try:
        import wandb

        return wandb.login(prompt=False, verify=False)
    except Exception:
        return False


class WandbMirror:
    """`history` is what metrics.jsonl keeps. `rewinds` is that it drops later steps.

    A thread makes every call to wandb, so that none can hold up a step or an exit for long.
    """

    def __init__(
        self, folder: RunFolder, recipe: Recipe, history: Iterable[Record], *, rewinds: bool
    ) -> None:
        self._folder = folder
        self._recipe = recipe
        self._history = history
        self._records: SimpleQueue[Record | None] = SimpleQueue()
        self._started = Event()
        self._thread = Thread(target=self._send_all, name="wandb", daemon=True)
        _keep_wandb_quiet()
        try:
            import wandb

            self._wandb = wandb
            self._set_offline_files_aside()
            # wandb cannot drop the steps that came after this checkpoint.
            self._noted_ids(new_run=rewinds)
        except Exception as error:
            logger.warning("wandb did not start (%r); metrics.jsonl has it all", error)
            return
        self._thread.start()

    def write(self, record: Record) -> None:
        if self._thread.is_alive():
            self._records.put(record)

    def close(self) -> None:
        if not self._thread.is_alive():
            return
        self._records.put(None)
        self._started.wait(START_SECONDS + _GRACE_SECONDS)
        self._thread.join(FINISH_SECONDS + _GRACE_SECONDS)
        if self._thread.is_alive():
            logger.warning("wandb did not finish in time; metrics.jsonl has it all")
            # This takes away wandb's exit hook, which would wait again.
            teardown = Thread(target=self._wandb.teardown, daemon=True)
            teardown.start()
            teardown.join(1)

    def _send_all(self) -> None:
        run = self._start()
        self._started.set()
        if run is None:
            return
        try:
            # A resumed run ignores the steps that the server already has.
            for record in chain(self._history, iter(self._records.get, None)):
                run.log(_numbers(record), step=record["step"], commit=True)
            run.finish()
        except Exception as error:
            logger.warning("wandb did not get every step (%r); metrics.jsonl has it all", error)

    def _start(self) -> Any:
        modes: list[Mode] = ["offline"]
        if self._recipe.log.wandb == "online":
            if wandb_has_login():
                modes.insert(0, "online")
            else:
                logger.warning("wandb has no login, so it logs offline; later, run `wandb sync`")
        for mode in modes:
            try:
                return self._open(mode)
            except Exception as error:
                logger.warning("wandb did not start %s (%r); metrics.jsonl has it all", mode, error)
        return None

    def _set_offline_files_aside(self) -> None:
        """The new start gets the whole history, so `wandb sync` should find only that one."""
        root = self._folder.path / "wandb"
        for old in root.glob("offline-run-*"):
            (root / "superseded").mkdir(exist_ok=True)
            old.rename(root / "superseded" / f"{old.name}-{_fresh_id()}")

    def _noted_ids(self, *, new_run: bool) -> dict[str, str]:
        """Return the ids of the wandb run and of its group, which wandb.json keeps."""
        file = self._folder.path / "wandb.json"
        ids = dict.fromkeys(["id", "group"], _fresh_id())
        with suppress(FileNotFoundError, UserError):
            ids |= read_json(file)
        if new_run:
            ids["id"] = _fresh_id()
        write_json(file, ids)
        return ids

    def _open(self, mode: Mode) -> Any:
        # An offline run cannot resume. Syncing it would add to what the server has under its id.
        ids = self._noted_ids(new_run=mode == "offline")
        recipe = self._recipe
        name = f"{recipe.name}-{recipe.size}"
        return self._wandb.init(
            project=recipe.log.project,
            name=name,
            id=ids["id"],
            group=os.environ.get("WANDB_RUN_GROUP") or f"{name}-{ids['group']}",
            resume="allow" if mode == "online" else None,
            dir=self._folder.path,
            mode=mode,
            config=recipe.model_dump(mode="json"),
            settings=self._wandb.Settings(
                init_timeout=START_SECONDS,
                finish_timeout=FINISH_SECONDS,
                finish_timeout_raises=True,
                console="off",
                silent=True,
            ),
        )


def _fresh_id() -> str:
    return uuid.uuid4().hex[:12]


def _numbers(record: Record) -> dict[str, float]:
    """FLOP counts overflow wandb's integers. A null stands for a value that is not finite."""
    return {
        key: float("nan" if value is None else value)
        for key, value in flatten(record).items()
        if key != "step"
    }
