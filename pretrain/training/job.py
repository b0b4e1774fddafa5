"""A job on one rank, and `pretrain.train`. Signals are caught before torch is imported."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from data_pipeline.console import USER_ERROR, show_messages
from data_pipeline.errors import UserError
from pretrain.formats.run_folder import RunFolder
from pretrain.recipe.precedence import flatten
from pretrain.training.launching.launch import Place, find_place
from pretrain.training.launching.stopping import StopRequest, catching_signals

_HEAD_START_SECONDS = 10


@contextmanager
def training_job(*, is_command: bool = True) -> Iterator[tuple[Place, StopRequest]]:
    """Find this process's rank and catch its signals. Of many ranks, only the first speaks."""
    place = find_place()
    if place.rank:
        logging.getLogger("pretrain").setLevel(logging.ERROR)
        logging.getLogger("data_pipeline").setLevel(logging.ERROR)
    with catching_signals(is_command=is_command) as stop:
        try:
            yield place, stop
        except UserError:
            # Most mistakes are the same on all ranks. Rank 0 says it and exits, and the launcher
            # then signals the others. A rank that is left waiting has something of its own to say.
            deadline = time.monotonic() + _HEAD_START_SECONDS
            while is_command and place.rank and time.monotonic() < deadline:
                if stop.pending():
                    raise SystemExit(USER_ERROR) from None
                time.sleep(0.05)
            raise


def train(
    *,
    recipe: str | PathLike[str] | None = None,
    size: str | None = None,
    preset: str | None = None,
    data: str | PathLike[str] | Sequence[str | PathLike[str]] = (),
    flops: float | str | None = None,
    out: str | PathLike[str] | None = None,
    ds_config: str | PathLike[str] = "zero2",
    settings: Mapping[str, Any] | None = None,
) -> RunFolder:
    """Run `pretrain train` in this process. `settings` has the keys of `--set`, dotted or nested.

    A run that was asked to stop is returned too, and is not `finished`.
    """
    import tomli_w

    from pretrain.training.launching.process_group import restored_afterwards

    assignments = []
    for key, value in flatten(settings or {}).items():
        try:
            plain = fspath(value) if isinstance(value, PathLike) else value
            assignments.append(key + tomli_w.dumps({"v": plain}).removeprefix("v"))
        except TypeError:
            raise UserError(f"the setting {key} cannot be {value!r}") from None
    with restored_afterwards(), ExitStack() as job:
        show_messages()
        place, stop = job.enter_context(training_job(is_command=False))
        from pretrain.planning.parent import default_recipe
        from pretrain.recipe.resolve import RunFlags
        from pretrain.training.start import train_from_flags

        folder = None if out is None else Path(out)
        flags = RunFlags(
            fspath(recipe) if recipe else default_recipe(assignments, folder),
            size=size,
            preset=preset,
            data=[fspath(each) for each in ([data] if isinstance(data, str | PathLike) else data)],
            flops=None if flops is None else str(flops),
            ds_config=fspath(ds_config),
            assignments=assignments,
            out=folder,
        )
        run, _ = train_from_flags(flags, place, stop)
    return run
