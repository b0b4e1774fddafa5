"""Held-out text that also occurs in a training split, found by windows of consecutive tokens."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.job import batches, encode_records
from data_pipeline.manifest import MANIFEST, SplitInfo, read_manifest
from data_pipeline.shards import Array, Bools, Documents, offsets_of
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.fields import UnclearFieldError
from data_pipeline.sources.records import ReadOptions, Source, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.split_reader import Split
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from data_pipeline.windows import (
    OVERLAP_WINDOW,
    Hashes,
    HashSearch,
    hashes_at,
    is_within_a_document,
    window_hashes,
)

logger = logging.getLogger(__name__)

# Stock phrases do not fill this one, even with a tokenizer of single bytes.
DOCUMENT_WINDOW = 32
EXAMPLES = 5
_EXAMPLE_TOKENS = 60
_THREADS = 4
NOWHERE = np.iinfo(np.int64).max


def holders_in_training(
    hashes: Hashes, folder: Path, *, window: int, across_documents: bool
) -> Array:
    """Return for each hash the first training document with such a window, or else NOWHERE.

    A document that is shorter than the window counts as one.
    """
    manifest = read_manifest(folder)
    split = Split(folder, manifest.splits["train"])
    search = HashSearch(hashes)
    firsts = offsets_of([shard.documents for shard in split.info.shards])
    holders = np.full(len(search.distinct), NOWHERE)
    lock = Lock()

    def search_shard(number: int) -> None:
        def note(places: Array, owners: Array) -> None:
            with lock:
                np.minimum.at(holders, places, firsts[number] + owners)

        documents = split.shard(number)
        lengths = documents.lengths.astype(np.int64) - manifest.has_eos
        for starts, places in search.find_windows(documents.ids, window):
            is_whole = is_within_a_document(documents, starts, window, eos=manifest.has_eos)
            counts = is_whole | across_documents
            note(places[counts], documents.owners(starts[counts]))
        short = np.flatnonzero(lengths < window)
        found, places = search.find(
            hashes_at(documents.ids, documents.offsets[short], lengths[short])
        )
        note(places, short[found])

    count = len(split.info.shards)
    with ThreadPoolExecutor(_THREADS) as pool, progress("shards", count, transient=True) as show:
        for done, _ in enumerate(pool.map(search_shard, range(count)), start=1):
            show(done, "")
    return holders[search.places]


def recurring_documents(held_out: Path, *, training: Path) -> Array:
    """Return the validation documents that are training text in a folder of the same tokenizer.

    A document is covered with windows, so it is found even where that text was cut otherwise.
    """
    manifest = read_manifest(held_out)
    split = Split(held_out, manifest.splits["validation"])
    is_tiny_grid = manifest.layout == "fixed" and manifest.settings["length"] < DOCUMENT_WINDOW
    if not split.info.shards or is_tiny_grid:
        # There are so few tiny grids that fresh draws repeat them.
        return np.zeros(0, np.int64)
    covers = [_cover(documents, eos=manifest.has_eos) for documents in split.shards()]
    hashes, counts = map(np.concatenate, zip(*covers, strict=True))
    holders = holders_in_training(hashes, training, window=DOCUMENT_WINDOW, across_documents=True)
    found = np.add.reduceat((holders != NOWHERE).astype(np.int64), offsets_of(counts)[:-1])
    # Different prompts and grids may share most of their tokens, as a template.
    enough = 0.5 if manifest.layout in ("packed", "padded") else 1.0
    return np.flatnonzero(found >= enough * counts)


def _cover(documents: Documents, *, eos: bool) -> tuple[Hashes, Array]:
    """Return the hashes of the windows that cover each document, and how many each one has."""
    lengths = documents.lengths.astype(np.int64) - eos
    counts = np.ceil(lengths / DOCUMENT_WINDOW).astype(np.int64).clip(min=1)
    owners = np.repeat(np.arange(len(documents)), counts)
    numbers = np.arange(len(owners)) - offsets_of(counts)[owners]
    sizes = lengths[owners].clip(max=DOCUMENT_WINDOW)
    # A document's last window ends where the document does.
    within = np.minimum(numbers * DOCUMENT_WINDOW, lengths[owners] - sizes)
    return hashes_at(documents.ids, documents.offsets[owners] + within, sizes), counts


def overlap(
    folder: Path, against: Sequence[str | Path] = (), reading: ReadOptions | None = None
) -> dict[str, Any]:
    """Measure the validation split, or other inputs. Memory grows only with that side."""
    manifest = read_manifest(folder)
    vocabulary = load_vocabulary(folder, parse_special=bool(manifest.settings.get("parse_special")))
    reading = reading or ReadOptions()
    if reading != ReadOptions() and not against:
        raise UserError("the flags for reading are for the inputs of --against; leave them out")
    if reading.detokenizer is None:
        reading = replace(reading, detokenizer=manifest.settings.get("detokenizer"))
    own = (
        (each, manifest.has_eos) for each in Split(folder, manifest.splits["validation"]).shards()
    )
    sought = Windows.of(_documents_of(against, vocabulary, reading) if against else own)
    if not len(sought.hashes):
        raise UserError(
            f"the held-out text has no document of {OVERLAP_WINDOW} tokens; see --against"
        )
    holders = np.full(len(sought.ids), NOWHERE)
    holders[sought.is_start] = holders_in_training(
        sought.hashes, folder, window=OVERLAP_WINDOW, across_documents=False
    )
    shared = int(np.count_nonzero(holders != NOWHERE))
    return {
        "share": shared / len(sought.hashes),
        "windows": len(sought.hashes),
        "shared_windows": shared,
        "window_tokens": OVERLAP_WINDOW,
        "examples": _examples(sought.ids, holders, vocabulary, manifest.splits["train"]),
    }


class Windows(NamedTuple):
    """The `ids` of some documents, where a window of one of them starts, and those windows."""

    ids: Array
    is_start: Bools
    hashes: Hashes
    short_documents: int

    @classmethod
    def of(cls, parts: Iterable[tuple[Documents, bool]]) -> "Windows":
        all_ids: list[Array] = [np.zeros(0, np.uint16)]
        all_starts = [np.zeros(0, bool)]
        short = 0
        for documents, eos in parts:
            starts = np.arange(len(documents.ids))
            all_ids.append(documents.ids)
            all_starts.append(is_within_a_document(documents, starts, OVERLAP_WINDOW, eos=eos))
            short += int(np.count_nonzero(documents.lengths - eos < OVERLAP_WINDOW))
        ids = np.concatenate(all_ids)
        is_start = np.concatenate(all_starts)
        hashes = np.zeros(0, np.uint64)
        if is_start.any():
            hashes = window_hashes(ids, OVERLAP_WINDOW)[is_start[: 1 - OVERLAP_WINDOW]]
        return cls(ids, is_start, hashes, short_documents=short)


def excluded_windows(
    inputs: Sequence[str | Path], vocabulary: Vocabulary, reading: ReadOptions
) -> Hashes:
    """Return the windows of the inputs of --exclude. Their fields and format are their own."""
    own = ReadOptions(encoding=reading.encoding, detokenizer=reading.detokenizer)
    try:
        sought = Windows.of(_documents_of(inputs, vocabulary, own, every_field=True))
    except UserError as error:
        raise UserError(
            f"--exclude: {error}. The flags for reading are for the corpus; to give this input its "
            "own, prepare it with --val-fraction 1, and exclude that folder"
        ) from None
    if not len(sought.hashes):
        raise UserError(f"the inputs of --exclude have no document of {OVERLAP_WINDOW} tokens")
    if sought.short_documents:
        logger.warning(
            "%d of the excluded documents have under %d tokens, and are not looked for",
            sought.short_documents,
            OVERLAP_WINDOW,
        )
    return np.unique(sought.hashes)


def _documents_of(
    against: Sequence[str | Path],
    vocabulary: Vocabulary,
    reading: ReadOptions,
    *,
    every_field: bool = False,
) -> Iterator[tuple[Documents, bool]]:
    """Yield some documents at a time, and whether they end in an EOS.

    With `every_field`, records that have several texts, such as a question and an answer, give all.
    """
    prepared = [Path(name) for name in against if Path(name, MANIFEST).is_file()]
    prepared = [path for path in prepared if (path / "train").is_dir()]
    for path in prepared:
        manifest = read_manifest(path)
        if manifest.tokenizer.fingerprint != vocabulary.info.fingerprint:
            raise UserError(f"{path} has another tokenizer than the corpus; name its raw files")
        for split in manifest.splits:
            for documents in Split(path, manifest.splits[split]).shards():
                yield documents, manifest.has_eos
    tally = Tally()
    sources = find_sources([name for name in against if Path(name) not in prepared], reading)

    def read(source: Source, options: ReadOptions) -> Iterator[tuple[Documents, bool]]:
        for task in cut_into_tasks([source], options):
            for records in batches(read_task(task, options, tally)):
                encode = vocabulary.backend.encode
                yield encode_records(records, encode, vocabulary.info, append_eos=False), False

    for source in sources:
        try:
            yield from read(source, reading)
        except UnclearFieldError as unclear:
            if not (every_field and unclear.prose):
                raise
            for field in unclear.prose:
                yield from read(source, replace(reading, text_field=field))
    tally.warn()


def _examples(
    ids: Array, holders: Array, vocabulary: Vocabulary, train: SplitInfo
) -> list[dict[str, Any]]:
    """Return the longest stretches of windows that all occur in training, and where each begins."""
    is_shared = holders != NOWHERE
    firsts = offsets_of([shard.documents for shard in train.shards])
    stretches = np.flatnonzero(np.diff(is_shared, prepend=False, append=False)).reshape(-1, 2)
    longest = stretches[np.argsort(stretches[:, 0] - stretches[:, 1], kind="stable")[:EXAMPLES]]
    examples = []
    for start, end in longest.tolist():
        tokens = ids[start : end + OVERLAP_WINDOW - 1]
        number = int(firsts.searchsorted(holders[start], side="right")) - 1
        examples.append(
            {
                "tokens": len(tokens),
                "text": vocabulary.decode(tokens[:_EXAMPLE_TOKENS]),
                "shard": train.shards[number].file,
                "row": int(holders[start] - firsts[number]),
            }
        )
    return examples
