"""`prepare`: raw text to a folder of shards, in tasks that survive a kill."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.claim import LOCK, claimed, pinned_revisions
from data_pipeline.console import progress
from data_pipeline.errors import UserError, unknown
from data_pipeline.finishing import journal_path, replay_journal, write_journal
from data_pipeline.job import BY_PARAGRAPH, WORK, Job, Receipt
from data_pipeline.locking import lock_on
from data_pipeline.manifest import MANIFEST, Layout, Manifest, read_manifest
from data_pipeline.overlap import excluded_windows
from data_pipeline.paragraphs import Unit, repeating_passages
from data_pipeline.shards import Bools, shard_problem
from data_pipeline.sifting import Sieve
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import TASK_BYTES, cut_into_tasks
from data_pipeline.splitting import Inputs, find_inputs
from data_pipeline.stored import fingerprint, write_bytes
from data_pipeline.vocabulary.chat import ChatTemplate
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from data_pipeline.vocabulary.template_settings import settings_in_force, with_template_settings
from data_pipeline.workers import run_jobs

logger = logging.getLogger(__name__)

# Raise this when the split changes, so that no folder is finished under other rules than it began.
SPLIT_RULES = 2
TEXT_LAYOUTS = ("packed", "padded", "prompted", "chat")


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
    split_names: bool = True,
    append_eos: bool = True,
    parse_special: bool = False,
    eos_token: str | None = None,
    mask_token: str | None = None,
    template_set: Mapping[str, Any] | None = None,
    deduplicate: bool = False,
    exclude: Sequence[str | Path] = (),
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
    _check_layout(layout, reading, append_eos=append_eos, parse_special=parse_special)
    if template_set and layout != "chat":
        raise UserError("--template-set is for --layout chat")
    reading = replace(reading, for_layout=layout)
    share, shares = task
    if not 0 <= share < shares:
        raise UserError(f"--task I/N counts from 0 to N - 1, so {share}/{shares} does not exist")

    found = find_inputs(
        inputs,
        reading,
        val_fraction=val_fraction,
        val_last=val_last,
        validation=validation,
        split_names=split_names,
    )
    unit = _unit(out, found, reading)
    vocabulary = load_vocabulary(
        tokenizer,
        parse_special=parse_special,
        eos=eos_token,
        mask=mask_token,
        for_chat=layout == "chat",
    )
    chat: dict[str, Any] = {}
    if layout == "chat":
        switches = settings_in_force(vocabulary.chat_template or "", template_set or {})
        chat["template_set"] = json.loads(json.dumps(switches, default=str))
        vocabulary = with_template_settings(vocabulary, template_set or {})
        chat["chat_template"] = fingerprint(vocabulary.chat_template)
        chat["stop_ids"] = list(ChatTemplate(vocabulary).stop_ids)
    tokenizer_key = _tokenizer_key(vocabulary) + (fingerprint(chat) if chat else "")
    if losses := vocabulary.losses():
        logger.warning("the tokenizer loses %s, so no model will write them", " and ".join(losses))
    revisions = pinned_revisions(out, found.sources)
    excluded = excluded_windows(exclude, vocabulary, reading).tobytes() if exclude else b""
    excluded_key = hashlib.sha256(excluded).hexdigest()[:16] if exclude else None
    sieve = Sieve(out, work=out / WORK, has_eos=append_eos, excluded=excluded_key)

    jobs: list[Job] = []
    for group, fraction in found.groups:
        pinned = [replace(source, revision=revisions.get(source.name)) for source in group]
        for pieces in cut_into_tasks(pinned, reading, task_bytes):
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
                sieve=sieve,
                unit=unit if fraction < 1 else None,
            )
            jobs.append(job)

    settings = {
        **reading.settings,
        "val_fraction": found.fraction,
        "val_last": val_last,
        "append_eos": append_eos,
        "parse_special": parse_special,
        "task_bytes": task_bytes,
        **chat,
    }
    sifting = {"deduplicate": deduplicate, "exclude": excluded_key}
    settings |= {key: value for key, value in sifting.items() if value}
    identity = {
        **settings,
        "layout": layout,
        "tokenizer": tokenizer_key,
        "inputs": _inputs_key(found, tasks=len(jobs)),
        "split_rules": SPLIT_RULES,
    }
    with claimed(out, identity, vocabulary, jobs):
        with lock_on(out / LOCK):
            if excluded_key and not (out / MANIFEST).exists():
                write_bytes(sieve.work / excluded_key, excluded)
        _work(out, jobs[share::shares], vocabulary, workers)
        with lock_on(out / LOCK):
            if (out / MANIFEST).exists():
                return _finished_manifest(out)
            waiting = [job for job in jobs if not (job.receipt.exists() or job.is_superseded)]
            if waiting:
                logger.info("%d of %d tasks are left to the others", len(waiting), len(jobs))
                return None
            if not journal_path(out).exists():
                receipts, repeating = _last_look(out, jobs, vocabulary, workers)
                for source in found.sources:
                    source.require_unchanged()
                _report_fallbacks(receipts)
                _report_notes(receipts)
                write_journal(
                    out,
                    receipts,
                    layout=layout,
                    tokenizer=vocabulary.info,
                    settings=settings | {"revisions": revisions},
                    inputs=found,
                    repeating=repeating,
                    sieve=sieve,
                    threads=workers,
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


def _check_layout(
    layout: str, reading: ReadOptions, *, append_eos: bool, parse_special: bool
) -> None:
    if layout not in TEXT_LAYOUTS:
        raise unknown("layout", layout, TEXT_LAYOUTS)
    if layout != "chat" and (layout == "prompted") != bool(reading.prompt_field):
        raise UserError("--layout prompted and --prompt-field go together")
    if reading.ignore_fields and layout not in ("prompted", "chat"):
        raise UserError("--ignore-field is for the layouts prompted and chat")
    if not append_eos and layout != "packed":
        raise UserError("--no-eos is for the packed layout only")
    if layout == "chat" and (parse_special or reading.detokenizer):
        raise UserError("--layout chat takes neither --parse-special nor --detokenizer")


def _unit(out: Path, found: Inputs, reading: ReadOptions) -> Unit | None:
    has_text = any(source.format == "text" for source in found.divided)
    if not (has_text and reading.cuts_passages and 0 < found.fraction < 1):
        return None
    return "paragraph" if (out / WORK / BY_PARAGRAPH).exists() else "passage"


def _tokenizer_key(vocabulary: Vocabulary) -> str:
    digest = hashlib.sha256(vocabulary.backend.content).hexdigest()
    return fingerprint([digest, vocabulary.info.model_dump()])


def _inputs_key(found: Inputs, *, tasks: int) -> str:
    groups = [found.divided, found.held_out, *([found.training] if found.training else [])]
    return fingerprint([[[source.key for source in group] for group in groups], tasks])


def _last_look(
    out: Path, jobs: Sequence[Job], vocabulary: Vocabulary, workers: int
) -> tuple[list[Receipt], Bools]:
    """Return the receipts of sound shards, and which validation documents repeat training text."""
    jobs = [replace(job, unit="paragraph") if job.is_superseded else job for job in jobs]
    # Another share's shard may have been lost since.
    _work(out, jobs, vocabulary, workers, last_look=True)
    receipts = [Receipt.model_validate_json(job.receipt.read_bytes()) for job in jobs]
    counts = [sum(shard.documents for shard in each.shards["validation"]) for each in receipts]
    # The tasks of inputs that are held out whole come last.
    lists = [job.paragraph_lists for job in jobs if job.unit == "passage"]
    if not lists:
        return receipts, np.zeros(0, bool)
    repeating = repeating_passages(lists, documents=counts)
    if repeating is None:
        logger.info("the passages repeat each other, so the text is split again, by paragraph")
        write_bytes(out / WORK / BY_PARAGRAPH, b"")
        return _last_look(out, jobs, vocabulary, workers)
    if repeating.any():
        logger.info(
            "%d of the %d held-out documents repeat paragraphs of the training text, and join it",
            repeating.sum(),
            len(repeating),
        )
    return receipts, repeating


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
        tasks = f"{count} of {len(receipts)} tasks"
        logger.info("%s, so the slower reference tokenizer did %s%s", reason, tasks, advice)
