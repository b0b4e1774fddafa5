"""How much held-out text also occurs in the training split.

A window is 13 consecutive tokens of one document.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.job import batches, encode_records
from data_pipeline.manifest import MANIFEST, Manifest, read_manifest
from data_pipeline.shards import Array, Bools, Documents
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.split_reader import CheckedSplit
from data_pipeline.vocabulary.loading import Vocabulary, load_vocabulary
from data_pipeline.windows import Hashes, Wanted, window_hashes

WINDOW = 13
EXAMPLES = 5
_SHOWN_TOKENS = 60


def _within_a_document(documents: Documents, starts: Array, *, eos: bool) -> Bools:
    ends = documents.offsets[documents.offsets.searchsorted(starts, side="right")]
    return starts + WINDOW <= ends - (1 if eos else 0)


def _held_out(
    folder: Path, against: Sequence[str | Path], vocabulary: Vocabulary, reading: ReadOptions
) -> Iterator[tuple[Documents, bool]]:
    """Some documents, and whether each ends in an EOS."""
    prepared = [Path(name) for name in against if Path(name, MANIFEST).is_file()]
    prepared = [path for path in prepared if (path / "train").is_dir()]
    for path in prepared if against else [folder]:
        manifest = read_manifest(path)
        if manifest.tokenizer.fingerprint != vocabulary.info.fingerprint:
            raise UserError(f"{path} has another tokenizer than {folder}; name its raw files")
        for split in manifest.splits if against else ["validation"]:
            for documents in CheckedSplit.of(path, manifest, split).shards():
                yield documents, manifest.has_eos
    tally = Tally()
    sources = find_sources([name for name in against if Path(name) not in prepared], reading)
    for task in cut_into_tasks(sources, reading):
        for records in batches(read_task(task, reading, tally)):
            encode = vocabulary.backend.encode
            yield encode_records(records, encode, vocabulary.info, append_eos=False), False
    tally.warn()


def _seen_in_training(folder: Path, manifest: Manifest, hashes: Hashes) -> Bools:
    wanted = Wanted(hashes)
    with progress("shard", len(manifest.splits["train"].shards), transient=True) as show:
        for number, documents in enumerate(CheckedSplit.of(folder, manifest, "train").shards()):
            show(number, "")
            for starts, places in wanted.find_windows(documents.ids, WINDOW):
                whole = _within_a_document(documents, starts, eos=manifest.has_eos)
                wanted.seen[places[whole]] = True
    return wanted.each_was_seen


def _examples(ids: Array, is_shared: Bools, vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """The longest stretches of windows that all occur in training."""
    stretches = np.flatnonzero(np.diff(is_shared, prepend=False, append=False)).reshape(-1, 2)
    longest = stretches[np.argsort(stretches[:, 0] - stretches[:, 1], kind="stable")[:EXAMPLES]]
    examples = []
    for start, end in longest.tolist():
        tokens = ids[start : end + WINDOW - 1]
        examples.append({"tokens": len(tokens), "text": vocabulary.decode(tokens[:_SHOWN_TOKENS])})
    return examples


def overlap(
    folder: Path, against: Sequence[str | Path] = (), reading: ReadOptions | None = None
) -> dict[str, Any]:
    """Of the validation split, or of other inputs. Memory grows only with that side."""
    manifest = read_manifest(folder)
    vocabulary = load_vocabulary(folder, parse_special=bool(manifest.settings.get("parse_special")))
    reading = reading or ReadOptions()
    if reading != ReadOptions() and not against:
        raise UserError("the flags for reading are for the inputs of --against; leave them out")
    if reading.detokenizer is None:
        reading = replace(reading, detokenizer=manifest.settings.get("detokenizer"))
    all_ids = [np.zeros(0, manifest.tokenizer.dtype)]
    all_whole = [np.zeros(0, bool)]
    for documents, eos in _held_out(folder, against, vocabulary, reading):
        all_ids.append(documents.ids)
        all_whole.append(_within_a_document(documents, np.arange(len(documents.ids)), eos=eos))
    ids = np.concatenate(all_ids)
    is_window = np.concatenate(all_whole)
    if not is_window.any():
        raise UserError(f"the held-out text has no document of {WINDOW} tokens; see --against")
    hashes = window_hashes(ids, WINDOW)[is_window[: 1 - WINDOW]]
    is_shared = np.zeros_like(is_window)
    is_shared[is_window] = _seen_in_training(folder, manifest, hashes)
    shared = int(is_shared.sum())
    return {
        "share": shared / len(hashes),
        "windows": len(hashes),
        "shared_windows": shared,
        "window_tokens": WINDOW,
        "examples": _examples(ids, is_shared, vocabulary),
    }
