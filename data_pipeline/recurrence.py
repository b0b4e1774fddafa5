"""Which validation documents of one prepared folder are training text in another.

A document is covered with windows, which are looked for anywhere in the training text. So it is
found even where that text was cut into other documents. One that is shorter than a window is
looked for as a whole document.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from data_pipeline.console import progress
from data_pipeline.manifest import Manifest, read_manifest
from data_pipeline.shards import Array, Documents, offsets_of
from data_pipeline.split_reader import CheckedSplit
from data_pipeline.windows import Hashes, Wanted, hashes_at

# Long enough that stock phrases do not fill it, even with a tokenizer of single bytes.
WINDOW = 32
_THREADS = 4


def recurring_documents(held_out: Path, *, training: Path) -> Array:
    """Their indices in the validation split. The folders must share a tokenizer."""
    manifest = read_manifest(held_out)
    split = CheckedSplit.of(held_out, manifest, "validation")
    is_tiny_grid = manifest.layout == "fixed" and manifest.settings["length"] < WINDOW
    if not split.info.shards or is_tiny_grid:
        # There are so few tiny grids that fresh draws repeat them.
        return np.zeros(0, np.int64)
    probes = [_probes(documents, manifest) for documents in split.shards()]
    wanted = Wanted(np.concatenate([hashes for hashes, _ in probes]))
    _look_for(wanted, training)
    counts = np.concatenate([counts for _, counts in probes])
    found = np.add.reduceat(wanted.each_was_seen.astype(np.int64), offsets_of(counts)[:-1])
    # Different prompts and grids may share most of their tokens, as a template.
    enough = 0.5 if manifest.layout in ("packed", "padded") else 1.0
    return np.flatnonzero(found >= enough * counts)


def _text_lengths(documents: Documents, manifest: Manifest) -> Array:
    return documents.lengths.astype(np.int64) - (1 if manifest.has_eos else 0)


def _probes(documents: Documents, manifest: Manifest) -> tuple[Hashes, Array]:
    """The hashes of the windows that cover each document, and how many each document has."""
    lengths = _text_lengths(documents, manifest)
    counts = np.ceil(lengths / WINDOW).astype(np.int64).clip(min=1)
    owners = np.repeat(np.arange(len(documents)), counts)
    numbers = np.arange(len(owners)) - offsets_of(counts)[owners]
    sizes = lengths[owners].clip(max=WINDOW)
    # A document's last window ends where the document does.
    starts = documents.offsets[owners] + np.minimum(numbers * WINDOW, lengths[owners] - sizes)
    return hashes_at(documents.ids, starts, sizes), counts


def _look_for(wanted: Wanted, folder: Path) -> None:
    manifest = read_manifest(folder)
    split = CheckedSplit.of(folder, manifest, "train")

    def search(number: int) -> None:
        documents = split.shard(number)
        for _, places in wanted.find_windows(documents.ids, WINDOW):
            wanted.seen[places] = True
        lengths = _text_lengths(documents, manifest)
        short = np.flatnonzero(lengths < WINDOW)
        wanted.mark(hashes_at(documents.ids, documents.offsets[short], lengths[short]))

    count = len(split.info.shards)
    with ThreadPoolExecutor(_THREADS) as pool, progress("shards", count, transient=True) as show:
        for done, _ in enumerate(pool.map(search, range(count)), start=1):
            show(done, "")
