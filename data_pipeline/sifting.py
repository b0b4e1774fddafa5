"""Training documents that are exact copies, or that overlap excluded text.

Each task marks its own shards, and the last step of a preparation decides from those marks. So
neither the workers nor their order matter, and the validation split is the same with any flags.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_pipeline.manifest import ShardInfo
from data_pipeline.shards import Bools, offsets_of, read_shard
from data_pipeline.stored import replacing
from data_pipeline.windows import OVERLAP_WINDOW, HashSearch, is_within_a_document

_MARK = np.dtype([("hash", "u8"), ("tokens", "u4"), ("overlaps", "?")])
# The hashes that are sorted at once, which takes about 1.7 GB. More need several passes.
_SORTED_AT_ONCE = 2**26


@dataclass(frozen=True)
class Sieve:
    """`work` holds the marks, and under the name `excluded` the hashes of any excluded windows."""

    work: Path
    has_eos: bool
    excluded: str | None = None

    def marks(self, shard: ShardInfo, path: Path) -> NDArray[Any]:
        """Return a mark for each document of the shard, which is read only the first time."""
        file = self.work / f"{shard.sha256}-{self.excluded}.marks"
        if file.exists():
            return np.fromfile(file, _MARK)
        documents = read_shard(path)
        marks = np.zeros(len(documents), _MARK)
        marks["tokens"] = documents.lengths
        content = documents.ids.data
        digests = bytearray()
        for start, end in pairwise(documents.offsets.tolist()):
            digests += hashlib.sha1(content[start:end], usedforsecurity=False).digest()[:8]
        marks["hash"] = np.frombuffer(digests, "<u8")
        if self.excluded is not None:
            search = _search_for(self.work / self.excluded)
            for starts, _ in search.find_windows(documents.ids, OVERLAP_WINDOW):
                is_whole = is_within_a_document(documents, starts, OVERLAP_WINDOW, eos=self.has_eos)
                marks["overlaps"][documents.owners(starts[is_whole])] = True
        with replacing(file) as temporary:
            marks.tofile(temporary)
        return marks


@lru_cache(1)
def _search_for(file: Path) -> HashSearch:
    return HashSearch(np.fromfile(file, np.uint64))


@dataclass(frozen=True)
class Sifted:
    """By shard, the documents to keep. `copied_share` is of the tokens that are kept."""

    kept: list[Bools]
    copied_share: float
    removed: dict[str, int]


def sift(sieve: Sieve, shards: Sequence[tuple[ShardInfo, Path]], *, deduplicate: bool) -> Sifted:
    """Of equal documents, the first is the original."""
    starts = offsets_of([shard.documents for shard, _ in shards])
    copies = np.split(_are_copies(sieve, shards), starts[1:-1]) if shards else []
    kept = []
    removed = {"exact copies": 0, "documents that overlap --exclude": 0}
    tokens = 0
    copied = 0
    for (shard, path), is_copy in zip(shards, copies, strict=True):
        marks = sieve.marks(shard, path)
        is_clean = ~marks["overlaps"]
        own = is_clean & ~(is_copy & deduplicate)
        kept.append(own)
        removed["documents that overlap --exclude"] += int(np.count_nonzero(~is_clean))
        removed["exact copies"] += int(np.count_nonzero(is_clean & ~own))
        tokens += int(marks["tokens"][own].sum())
        copied += int(marks["tokens"][own & is_copy].sum())
    return Sifted(kept, copied_share=copied / max(tokens, 1), removed=removed)


def _are_copies(sieve: Sieve, shards: Sequence[tuple[ShardInfo, Path]]) -> Bools:
    """Each pass takes the hashes of one remainder, and finds the values among them that recur."""
    starts = offsets_of([shard.documents for shard, _ in shards]).tolist()
    is_copy = np.zeros(starts[-1], bool)
    passes = math.ceil(len(is_copy) / _SORTED_AT_ONCE)
    for remainder in range(passes):
        by_shard = (sieve.marks(*each)["hash"] for each in shards)
        hashes = np.concatenate([own[own % passes == remainder] for own in by_shard])
        hashes.sort()
        recurring = hashes[1:][hashes[1:] == hashes[:-1]]
        del hashes
        was_seen = np.zeros(len(recurring), bool)
        for each, start in zip(shards, starts, strict=False) if len(recurring) else ():
            own = sieve.marks(*each)["hash"]
            # Sorted, they are found faster, and a stable sort keeps the original ahead.
            order = own.argsort(kind="stable")
            places = recurring.searchsorted(own[order]).clip(max=len(recurring) - 1)
            recurs = recurring[places] == own[order]
            places = places[recurs]
            is_copy[start + order[recurs]] = was_seen[places] | (np.diff(places, prepend=-1) == 0)
            was_seen[places] = True
    return is_copy
