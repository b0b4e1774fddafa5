"""An output folder belongs to one preparation: one set of inputs and settings."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from data_pipeline.errors import UserError
from data_pipeline.job import WORK, Job
from data_pipeline.manifest import MANIFEST, PREPARATION, SPLITS
from data_pipeline.stored import read_json, write_json
from data_pipeline.vocabulary.backends import SentencePieceBackend, TokenizersBackend
from data_pipeline.vocabulary.loading import Vocabulary

LOCK = ".lock"


@contextlib.contextmanager
def claimed(
    out: Path, identity: dict[str, Any], vocabulary: Vocabulary, jobs: Sequence[Job]
) -> Iterator[None]:
    """Start a preparation in `out`, or check that the one there is this one.

    After a stop on bad input the user has to change a file or a flag, so the next call may
    differ. It keeps the finished tasks that the change does not touch.
    """
    record, stopped = out / PREPARATION, out / WORK / "stopped-on-bad-input"
    names = {path.name for path in out.iterdir()} if out.exists() else set()
    if names and names.isdisjoint([LOCK, PREPARATION]):
        raise UserError(f"{out} holds other files; choose a new or empty folder for --out")
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / LOCK):
        finished = (out / MANIFEST).exists()
        earlier = read_json(record) if record.exists() else {}
        if earlier != identity:
            if finished or (earlier and not stopped.exists()):
                raise UserError(
                    f"{out} was prepared with other settings: {_changes(earlier, identity)}. "
                    "Choose another --out, or delete that folder"
                )
            stricter = earlier.get("skip_malformed") and not identity["skip_malformed"]
            _keep_only(out, [] if stricter else jobs)
            vocabulary.save(out)
            write_json(record, identity)
            stopped.unlink(missing_ok=True)
        if not finished:
            (out / WORK).mkdir(exist_ok=True)
    try:
        yield
    except UserError:
        with contextlib.suppress(OSError):
            stopped.touch()
        raise


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    wording = {
        "inputs": "the inputs differ in name, size or modification time",
        "tokenizer": "the tokenizer differs",
    }
    return "; ".join(
        wording.get(key, f"{key} was {earlier.get(key)!r}, not {value!r}")
        for key, value in now.items()
        if earlier.get(key) != value
    )


def _keep_only(out: Path, jobs: Sequence[Job]) -> None:
    finished = {job.receipt: job.name for job in jobs if job.receipt.exists()}
    for receipt in (out / WORK).glob("*.receipt"):
        if receipt not in finished:
            receipt.unlink()
    names = set(finished.values())
    for split in SPLITS:
        for shard in (out / split).glob("*.arrow"):
            if shard.name.partition("-")[0] not in names:
                shard.unlink()
    for backend in (TokenizersBackend, SentencePieceBackend):
        (out / backend.file).unlink(missing_ok=True)
