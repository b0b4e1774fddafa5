"""`prepare`: raw text to a folder of shards, in tasks that survive a kill."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from data_pipeline.claim import LOCK, claimed, pinned_revisions
from data_pipeline.console import progress
from data_pipeline.errors import UserError, unknown
from data_pipeline.finishing import journal_path, replay_journal, write_journal
from data_pipeline.job import Job, Receipt
from data_pipeline.locking import lock_on
from data_pipeline.manifest import (
    MANIFEST,
    Layout,
    Manifest,
    fingerprint,
    read_manifest,
)
from data_pipeline.shards import shard_problem
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Source, Tally
from data_pipeline.sources.tasks import TASK_BYTES, cut_into_tasks
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from data_pipeline.workers import run_jobs

logger = logging.getLogger(__name__)

TEXT_LAYOUTS = ("packed", "padded", "prompted")
SMALL_CORPUS_BYTES = 100 * 10**6


def prepare(
    inputs: Sequence[str | Path],
    out: str | Path,
    tokenizer: str | Path,
    *,
    reading: ReadOptions | None = None,
    layout: Layout | None = None,
    val_fraction: float | None = None,
    val_last: int | None = None,
    validation: Sequence[str | Path] = (),
    append_eos: bool = True,
    parse_special: bool = False,
    eos_token: str | None = None,
    mask_token: str | None = None,
    fast: bool = True,
    workers: int = 1,
    task: tuple[int, int] = (0, 1),
    task_bytes: int = TASK_BYTES,
) -> Manifest | None:
    """Tokenize the inputs into `out`, or carry on where an earlier call stopped.

    The arguments are the flags of `data-pipeline prepare`. With `task=(i, n)` this call does
    every n-th task from task i, and returns None while others are unfinished. More than one
    worker needs the usual `if __name__ == "__main__"` guard in the calling script.
    """
    out = Path(out)
    reading = reading or ReadOptions()
    if not layout:
        layout = "prompted" if reading.prompt_field else "packed"
    _check_layout(layout, reading, append_eos=append_eos)
    _check_split(val_fraction=val_fraction, val_last=val_last, validation=validation)
    share, shares = task
    if not 0 <= share < shares:
        raise UserError(f"--task I/N counts from 0 to N - 1, so {share}/{shares} does not exist")

    sources, held_out = _find_inputs(inputs, reading, validation=validation)
    split_by_default = val_fraction is None and val_last is None and not held_out
    if split_by_default:
        val_fraction = _default_fraction(sources)
    elif not val_fraction:
        val_fraction = 0.0
    vocabulary = load_vocabulary(
        tokenizer, parse_special=parse_special, eos=eos_token, mask=mask_token
    )
    tokenizer_key = _tokenizer_key(vocabulary)
    if losses := vocabulary.losses():
        logger.warning("the tokenizer loses %s, so no model will write them", " and ".join(losses))
    revisions = pinned_revisions(out, [*sources, *held_out])
    sources = [replace(source, revision=revisions.get(source.name)) for source in sources]
    held_out = [replace(source, revision=revisions.get(source.name)) for source in held_out]

    jobs: list[Job] = []
    for group, fraction in ((sources, val_fraction), (held_out, 1.0)):
        for pieces in cut_into_tasks(group, reading, task_bytes):
            job = Job(
                out=out,
                number=len(jobs),
                task=pieces,
                reading=reading,
                val_fraction=fraction,
                append_eos=append_eos,
                tokenizer_key=f"{tokenizer_key}{parse_special}",
                fast=fast,
                parse_special=parse_special,
            )
            jobs.append(job)

    settings = {
        **asdict(reading),
        "val_fraction": val_fraction,
        "val_last": val_last,
        "append_eos": append_eos,
        "parse_special": parse_special,
        "task_bytes": task_bytes,
    }
    identity = {
        **settings,
        "layout": layout,
        "tokenizer": tokenizer_key,
        "inputs": _inputs_key(sources=sources, held_out=held_out, tasks=len(jobs)),
    }
    with claimed(out, identity, vocabulary, jobs):
        _work(out, jobs[share::shares], vocabulary, workers)
        with lock_on(out / LOCK):
            if (out / MANIFEST).exists():
                return _finished_manifest(out)
            waiting = [job for job in jobs if not job.receipt.exists()]
            if waiting:
                logger.info("%d of %d tasks are left to the others", len(waiting), len(jobs))
                return None
            if not journal_path(out).exists():
                # Another share's shard may have been lost since.
                _work(out, jobs, vocabulary, workers, last_look=True)
                for source in (*sources, *held_out):
                    source.require_unchanged()
                receipts = [Receipt.model_validate_json(job.receipt.read_bytes()) for job in jobs]
                _report_fallbacks(receipts)
                _report_notes(receipts)
                write_journal(
                    out,
                    receipts,
                    layout=layout,
                    tokenizer=vocabulary.info,
                    settings=settings | {"revisions": revisions},
                    fill_splits=split_by_default,
                )
            replay_journal(out)
    return _finished_manifest(out)


def _finished_manifest(out: Path) -> Manifest:
    manifest = read_manifest(out)
    for split in manifest.splits.values():
        for shard in split.shards:
            if problem := shard_problem(out, shard, read=False):
                raise UserError(f"{problem}; restore it, or delete {out} and prepare it again")
    return manifest


def _check_layout(layout: str, reading: ReadOptions, *, append_eos: bool) -> None:
    if layout not in TEXT_LAYOUTS:
        raise unknown("layout", layout, TEXT_LAYOUTS)
    if (layout == "prompted") != bool(reading.prompt_field):
        raise UserError("--layout prompted and --prompt-field go together")
    if not append_eos and layout != "packed":
        raise UserError("--no-eos is for the packed layout only")


def _check_split(
    *, val_fraction: float | None, val_last: int | None, validation: Sequence[str | Path]
) -> None:
    given = [val_fraction is not None, val_last is not None, bool(validation)]
    if given.count(True) > 1:
        raise UserError("give only one of --val-fraction, --val-last and --validation")
    if val_fraction is not None and not 0 <= val_fraction <= 1:
        raise UserError(f"--val-fraction must lie between 0 and 1, not {val_fraction}")
    if val_last is not None and val_last < 1:
        raise UserError(f"--val-last must be at least 1, not {val_last}")


def _find_inputs(
    inputs: Sequence[str | Path], reading: ReadOptions, *, validation: Sequence[str | Path]
) -> tuple[list[Source], list[Source]]:
    """The sources to split, and those that are all for validation."""
    sources = find_sources(inputs, reading)
    held_out = find_sources(validation, reading)
    # A folder of inputs may contain the validation file, which must not be trained on.
    names = {source.name for source in held_out}
    sources = [source for source in sources if source.name not in names]
    if not sources and not held_out:
        raise UserError("there is nothing to prepare; name at least one input")
    return sources, held_out


def _default_fraction(sources: Sequence[Source]) -> float:
    size_is_known = all(source.format != "hub" for source in sources)
    size = sum(source.size for source in sources)
    return 0.05 if size_is_known and size < SMALL_CORPUS_BYTES else 0.005


def _tokenizer_key(vocabulary: Vocabulary) -> str:
    digest = hashlib.sha256(vocabulary.backend.content).hexdigest()
    return fingerprint([digest, vocabulary.info.model_dump()])


def _inputs_key(*, sources: Sequence[Source], held_out: Sequence[Source], tasks: int) -> str:
    files = [
        [source.key for source in sources],
        [source.key for source in held_out],
    ]
    return fingerprint([files, tasks])


def _work(
    out: Path, jobs: Sequence[Job], vocabulary: Vocabulary, workers: int, *, last_look: bool = False
) -> None:
    if (out / MANIFEST).exists():
        _finished_manifest(out)
        logger.info("%s is already prepared", out)
        return
    # Once there is a journal, shards may have moved.
    if not journal_path(out).exists():
        for job in jobs:
            job.forget_if_damaged(read=not last_look)
    pending = [job for job in jobs if not job.receipt.exists()]
    done = len(jobs) - len(pending)
    if last_look and not pending:
        return
    if done:
        logger.info("%d of %d tasks were finished earlier", done, len(jobs))
    with progress("tasks", total=len(jobs), done=done) as update:

        def show(finished: int, text_bytes: int) -> None:
            update(done + finished, f"{text_bytes / 1e6:,.0f} MB of text")

        run_jobs(pending, vocabulary, workers, show)


def _report_notes(receipts: Sequence[Receipt]) -> None:
    tally = Tally()
    for receipt in receipts:
        for kind, notes in receipt.notes.items():
            for text in notes:
                tally.note(kind, text)
    tally.warn()


def _report_fallbacks(receipts: Sequence[Receipt]) -> None:
    reasons = [receipt.fallback for receipt in receipts if receipt.fallback]
    for reason in sorted(set(reasons)):
        count = reasons.count(reason)
        advice = "" if count == len(receipts) else "; --no-fast uses it for all"
        logger.info(
            "%s, so the slower reference tokenizer did %d of %d tasks%s",
            reason,
            count,
            len(receipts),
            advice,
        )
