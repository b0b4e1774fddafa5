"""Held-out text that also occurs in a training split, found by windows of consecutive tokens."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.job import batches, encode_records
from data_pipeline.manifest import MANIFEST, read_manifest
from data_pipeline.shards import Array, Bools, Documents, offsets_of
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.split_reader import Split
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from data_pipeline.windows import Hashes, HashSearch, hashes_at, window_hashes

# The usual n-gram of contamination studies.
OVERLAP_WINDOW = 13
# Stock phrases do not fill this one, even with a tokenizer of single bytes.
DOCUMENT_WINDOW = 32
EXAMPLES = 5
_EXAMPLE_TOKENS = 60
_THREADS = 4


def occur_in_training(
    hashes: Hashes, folder: Path, *, window: int, across_documents: bool
) -> Bools:
    """Return which of the hashes are those of a training window, or of a shorter whole document."""
    manifest = read_manifest(folder)
    split = Split(folder, manifest.splits["train"])
    search = HashSearch(hashes)

    def search_shard(number: int) -> None:
        documents = split.shard(number)
        lengths = documents.lengths.astype(np.int64) - manifest.has_eos
        for starts, places in search.find_windows(documents.ids, window):
            is_whole = _is_within_a_document(documents, starts, window, eos=manifest.has_eos)
            search.seen[places[is_whole | across_documents]] = True
        short = np.flatnonzero(lengths < window)
        search.mark(hashes_at(documents.ids, documents.offsets[short], lengths[short]))

    count = len(split.info.shards)
    with ThreadPoolExecutor(_THREADS) as pool, progress("shards", count, transient=True) as show:
        for done, _ in enumerate(pool.map(search_shard, range(count)), start=1):
            show(done, "")
    return search.each_was_seen


def _is_within_a_document(documents: Documents, starts: Array, window: int, *, eos: bool) -> Bools:
    ends = documents.offsets[documents.offsets.searchsorted(starts, side="right")]
    return starts + window <= ends - eos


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
    occurs = occur_in_training(hashes, training, window=DOCUMENT_WINDOW, across_documents=True)
    found = np.add.reduceat(occurs.astype(np.int64), offsets_of(counts)[:-1])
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
    window = OVERLAP_WINDOW
    all_ids = [np.zeros(0, manifest.tokenizer.dtype)]
    all_whole = [np.zeros(0, bool)]
    for documents, eos in _held_out(folder, against, vocabulary, reading):
        starts = np.arange(len(documents.ids))
        all_ids.append(documents.ids)
        all_whole.append(_is_within_a_document(documents, starts, window, eos=eos))
    ids = np.concatenate(all_ids)
    is_window = np.concatenate(all_whole)
    if not is_window.any():
        raise UserError(f"the held-out text has no document of {window} tokens; see --against")
    hashes = window_hashes(ids, window)[is_window[: 1 - window]]
    is_shared = np.zeros_like(is_window)
    is_shared[is_window] = occur_in_training(hashes, folder, window=window, across_documents=False)
    shared = int(is_shared.sum())
    return {
        "share": shared / len(hashes),
        "windows": len(hashes),
        "shared_windows": shared,
        "window_tokens": window,
        "examples": _examples(ids, is_shared, vocabulary),
    }


def _held_out(
    folder: Path, against: Sequence[str | Path], vocabulary: Vocabulary, reading: ReadOptions
) -> Iterator[tuple[Documents, bool]]:
    """Yield some documents at a time, and whether they end in an EOS."""
    prepared = [Path(name) for name in against if Path(name, MANIFEST).is_file()]
    prepared = [path for path in prepared if (path / "train").is_dir()]
    for path in prepared if against else [folder]:
        manifest = read_manifest(path)
        if manifest.tokenizer.fingerprint != vocabulary.info.fingerprint:
            raise UserError(f"{path} has another tokenizer than {folder}; name its raw files")
        for split in manifest.splits if against else ["validation"]:
            for documents in Split(path, manifest.splits[split]).shards():
                yield documents, manifest.has_eos
    tally = Tally()
    sources = find_sources([name for name in against if Path(name) not in prepared], reading)
    for task in cut_into_tasks(sources, reading):
        for records in batches(read_task(task, reading, tally)):
            encode = vocabulary.backend.encode
            yield encode_records(records, encode, vocabulary.info, append_eos=False), False
    tally.warn()


def _examples(ids: Array, is_shared: Bools, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Return the longest stretches of windows that all occur in training."""
    stretches = np.flatnonzero(np.diff(is_shared, prepend=False, append=False)).reshape(-1, 2)
    longest = stretches[np.argsort(stretches[:, 0] - stretches[:, 1], kind="stable")[:EXAMPLES]]
    examples = []
    for start, end in longest.tolist():
        tokens = ids[start : end + OVERLAP_WINDOW - 1]
        examples.append(
            {"tokens": len(tokens), "text": vocabulary.decode(tokens[:_EXAMPLE_TOKENS])}
        )
    return examples
