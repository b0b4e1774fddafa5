"""An output folder belongs to one preparation: one set of inputs and settings."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError
from data_pipeline.job import WORK, Job
from data_pipeline.locking import lock_on
from data_pipeline.manifest import MANIFEST, PREPARATION, SPLITS
from data_pipeline.sources import hub
from data_pipeline.sources.records import Source
from data_pipeline.stored import read_json, write_json
from data_pipeline.vocabulary.backends import SentencePieceBackend, TokenizersBackend
from data_pipeline.vocabulary.loading import CONFIG, Vocabulary

LOCK = ".lock"
REVISIONS = ".revisions.json"
_STOPPED = f"{WORK}/stopped-on-bad-input"
_TOKENIZER_FILES = {TokenizersBackend.file, SentencePieceBackend.file, CONFIG}


@contextlib.contextmanager
def claimed(
    out: Path, identity: dict[str, Any], vocabulary: Vocabulary, jobs: Sequence[Job]
) -> Iterator[None]:
    """Start a preparation in `out`, or check that the one there is this one.

    After a stop on bad input the user has to change a file or a flag, so the next call may
    differ. It keeps the finished tasks that the change does not touch.
    """
    _refuse_foreign_folder(out)
    record = out / PREPARATION
    stopped = out / _STOPPED
    with lock_on(out / LOCK):
        finished = (out / MANIFEST).exists()
        earlier = read_json(record) if record.exists() else {}
        if earlier != identity:
            under_way = bool(earlier) and not stopped.exists()
            if finished or under_way:
                changes = _changes(earlier=earlier, now=identity)
                raise UserError(
                    f"{out} was prepared with other settings: {changes}. "
                    "Choose another --out, or delete that folder"
                )
            # A finished task may have skipped a record that is now an error.
            is_stricter = earlier.get("skip_malformed") and not identity["skip_malformed"]
            _keep_only(out, [] if is_stricter else jobs)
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


def pinned_revisions(out: Path, sources: Sequence[Source]) -> dict[str, str]:
    """Return each hub source's commit. The first call for a folder decides it for all others."""
    names = [source.name for source in sources if source.format == "hub"]
    if not names:
        return {}
    _refuse_foreign_folder(out)
    with lock_on(out / LOCK):
        pinned = read_json(out / REVISIONS) if (out / REVISIONS).exists() else {}
        if new := hub.resolve_commits(name for name in names if name not in pinned):
            pinned |= new
            write_json(out / REVISIONS, pinned)
    return {name: pinned[name] for name in names if name in pinned}


def _refuse_foreign_folder(out: Path) -> None:
    if not out.exists():
        return
    names = {path.name for path in out.iterdir()}
    if PREPARATION in names:
        return
    # A preparation takes its lock, and saves the tokenizer, before it writes its record.
    has_begun = any(name.startswith((LOCK, REVISIONS)) for name in names)
    visible = {name for name in names if not name.startswith(".")}
    if names and not (has_begun and visible <= _TOKENIZER_FILES):
        raise UserError(f"{out} holds other files; choose a new or empty folder for --out")


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    wording = {
        "inputs": "the inputs differ in name, size or modification time",
        "tokenizer": "the tokenizer differs",
        "exclude": "the text of --exclude differs",
        "split_rules": "its split follows earlier rules, under which held-out text could leak",
    }
    changes = []
    for key in now | earlier:
        before = earlier.get(key)
        value = now.get(key)
        if before != value:
            changes.append(wording.get(key, f"{key} was {before!r}, not {value!r}"))
    return "; ".join(changes)


def _keep_only(out: Path, jobs: Sequence[Job]) -> None:
    finished = {job.receipt: job.name for job in jobs if job.receipt.exists()}
    for receipt in (out / WORK).glob("*.receipt"):
        if receipt not in finished:
            receipt.unlink()
    names = set(finished.values())
    for split in SPLITS:
        for shard in (out / split).glob("*.arrow"):
            job_name = shard.name.partition("-")[0]
            if job_name not in names:
                shard.unlink()
    for backend in (TokenizersBackend, SentencePieceBackend):
        (out / backend.file).unlink(missing_ok=True)
