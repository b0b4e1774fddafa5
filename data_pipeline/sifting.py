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
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_pipeline.manifest import ShardInfo
from data_pipeline.shards import Bools, read_shard
from data_pipeline.stored import replacing
from data_pipeline.windows import OVERLAP_WINDOW, HashSearch, is_within_a_document

_MARK = np.dtype([("hash", "u8"), ("tokens", "u4"), ("overlaps", "?")])
# The hashes that are sorted at once, which takes about 1.2 GB. More need several passes.
_SORTED_AT_ONCE = 2**26


@dataclass(frozen=True)
class Sieve:
    """`work` holds the marks, and under the name `excluded` the hashes of any excluded windows."""

    out: Path
    work: Path
    has_eos: bool
    excluded: str | None = None

    def marks(self, shard: ShardInfo) -> NDArray[Any]:
        """Return a mark for each document of the shard, which is read only the first time."""
        # Two workers may have equal shards, and must not write one file at once.
        file = self.work / f"{Path(shard.file).stem}-{shard.sha256}-{self.excluded}.marks"
        if file.exists():
            return np.fromfile(file, _MARK)
        documents = read_shard(self.out / shard.file)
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


class Part(NamedTuple):
    """The `chosen` documents of a task's shard, which become the finished shard `file`."""

    file: str
    shard: ShardInfo
    chosen: Bools


class Sifted(NamedTuple):
    """`copied_share` is of the tokens that are `kept`."""

    kept: list[Part]
    copied_share: float
    removed: dict[str, int]


def sift(sieve: Sieve, parts: Sequence[Part], *, deduplicate: bool) -> Sifted:
    kept = []
    removed = {"exact copies": 0, "documents that overlap --exclude": 0}
    tokens = 0
    copied = 0
    for part, is_original in zip(parts, _originals(sieve, parts), strict=True):
        marks = sieve.marks(part.shard)
        is_clean = part.chosen & ~marks["overlaps"]
        own = is_clean & is_original if deduplicate else is_clean
        kept.append(part._replace(chosen=own))
        removed["documents that overlap --exclude"] += int(np.sum(part.chosen & ~is_clean))
        removed["exact copies"] += int(np.sum(is_clean & ~own))
        tokens += int(marks["tokens"][own].sum())
        copied += int(marks["tokens"][own & ~is_original].sum())
    return Sifted(kept, copied_share=copied / max(tokens, 1), removed=removed)


def _originals(sieve: Sieve, parts: Sequence[Part]) -> list[Bools]:
    """Mark by part the first of equal documents. Each pass takes the hashes of one remainder.

    Only the hashes are sorted, since their places would take several times the memory.
    """
    originals = [part.chosen.copy() for part in parts]
    passes = math.ceil(sum(map(len, originals)) / _SORTED_AT_ONCE)
    for remainder in range(passes):
        by_part = (sieve.marks(part.shard)["hash"][part.chosen] for part in parts)
        hashes = np.concatenate([own[own % passes == remainder] for own in by_part])
        hashes.sort()
        recurring = hashes[1:][hashes[1:] == hashes[:-1]]
        del hashes
        if not len(recurring):
            continue
        was_seen = np.zeros(len(recurring), bool)
        for part, is_original in zip(parts, originals, strict=True):
            documents = np.flatnonzero(part.chosen)
            own = sieve.marks(part.shard)["hash"][documents]
            distinct, firsts, inverse = np.unique(own, return_index=True, return_inverse=True)
            places = recurring.searchsorted(distinct).clip(max=len(recurring) - 1)
            recurs = recurring[places] == distinct
            is_original[documents[recurs[inverse]]] = False
            is_original[documents[firsts[recurs & ~was_seen[places]]]] = True
            was_seen[places[recurs]] = True
    return originals
