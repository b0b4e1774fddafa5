"""Rows by position: row n of a run is a function of the seed and n, so there is no loader state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.inspection import tokenizer_problems
from data_pipeline.manifest import SPLITS, Layout, TokenizerInfo, fingerprint, read_manifest
from data_pipeline.shards import CheckedSplit, Split, damaged
from pretrain.draws import Bools, Ints, permute, uniform

# A mixture holds its weights exactly, to one row, within each run of this many rows.
MIXTURE_PERIOD = 2**16
# The shuffle costs little more for thousands of rows than for one. The largest batch is kept.
_SHUFFLED_AT_ONCE = 2**12
_STRETCHES_KEPT = 2**8 + 2


@dataclass(frozen=True)
class Batch:
    """Clean rows x0 [B, L]. Only `corruptible` positions are noised, scored and counted.

    `attended` is None where every position is. `frame` marks the BOS and EOS put around a row.
    """

    x0: Ints
    corruptible: Bools
    frame: Bools
    attended: Bools | None
    tokenizer: TokenizerInfo

    @property
    def length(self) -> int:
        return self.x0.shape[1]

    def with_mask_id(self, mask_id: int | None) -> "Batch":
        """As a model sees the ids. The published DUO takes our mask's for one more token."""
        return replace(self, tokenizer=self.tokenizer.model_copy(update={"mask_id": mask_id}))


def opening_id(tokenizer: TokenizerInfo) -> int:
    """The token that starts a row: BOS, or EOS for a tokenizer that has none."""
    return tokenizer.eos if tokenizer.bos_id is None else tokenizer.bos_id


class Corpus:
    """One prepared folder, or a weighted mixture of several, cut into rows of `length`."""

    def __init__(
        self, folders: Sequence[Path], weights: Sequence[float], length: int, score_frame: bool
    ) -> None:
        self.folders = list(folders)
        self.length = length
        self.score_frame = score_frame
        self.manifests = [read_manifest(folder) for folder in folders]
        self.tokenizer = self.manifests[0].tokenizer
        self.layout = self.manifests[0].layout
        for folder, manifest in zip(folders, self.manifests, strict=True):
            if manifest.tokenizer.fingerprint != self.tokenizer.fingerprint:
                problem = "were prepared with different tokenizers"
            elif manifest.layout != self.layout:
                problem = f"have different layouts ({self.layout} and {manifest.layout})"
            else:
                continue
            raise UserError(f"{folders[0]} and {folder} {problem}; prepare them alike to mix them")
        for folder, manifest in zip(folders, self.manifests, strict=True):
            if (needed := manifest.settings.get("length", length)) != length:
                raise UserError(
                    f"the rows of {folder} have {needed} tokens; set model.length={needed}"
                )
        if self.layout == "packed" and length < 3:
            raise UserError(
                "a packed row needs model.length of at least 3, for BOS, a token and EOS"
            )
        shares = np.array(weights or [1.0] * len(folders))
        # Of each period's rows, folder i has those from slots[i] up to slots[i + 1].
        bounds = np.cumsum([0, *shares / shares.sum()])
        self.slots = np.rint(bounds * MIXTURE_PERIOD).astype(int)
        if (np.diff(self.slots) == 0).any():
            raise UserError(f"each weight of a mixture must be at least 1/{MIXTURE_PERIOD} of all")
        self._splits: dict[str, list[CheckedSplit]] = {}

    def splits(self, name: str) -> list[CheckedSplit]:
        """One for each folder. All readers share them, so a shard is checked once."""
        if name not in self._splits:
            self._splits[name] = [
                CheckedSplit(folder, manifest.splits[name], self.tokenizer.vocab_size)
                for folder, manifest in zip(self.folders, self.manifests, strict=True)
            ]
        return self._splits[name]

    def parts(self) -> list["Corpus"]:
        """Each folder by itself."""
        parts = [Corpus([folder], [], self.length, self.score_frame) for folder in self.folders]
        for number, part in enumerate(parts):
            part._splits = {name: [self.splits(name)[number]] for name in SPLITS}
        return parts

    @property
    def fingerprint(self) -> str:
        each = [manifest.fingerprint for manifest in self.manifests]
        return each[0] if len(each) == 1 else fingerprint([each, self.slots.tolist()])

    def row_counts(self, split: str) -> list[int]:
        infos = [manifest.splits[split] for manifest in self.manifests]
        if self.layout == "packed":
            return [info.tokens // (self.length - 2) for info in infos]
        return [info.documents for info in infos]

    def epochs(self, rows: int) -> list[float]:
        """How often a run of `rows` rows goes over each folder."""
        drawn = rows * np.diff(self.slots) / MIXTURE_PERIOD
        return [float(n / max(m, 1)) for n, m in zip(drawn, self.row_counts("train"), strict=True)]

    def require_sound_tokenizer(self) -> None:
        """The first folder's is copied into every checkpoint and model."""
        if problems := tokenizer_problems(self.folders[0], self.manifests[0]):
            raise damaged(problems[0])

    def require(self, split: str, rows: int, remedy: str) -> None:
        for folder, count in zip(self.folders, self.row_counts(split), strict=True):
            if count < rows:
                raise UserError(
                    f"too little data: the {split} split of {folder} gives {count:,} rows of "
                    f"{self.length} tokens, and needs at least {rows:,}; {remedy}"
                )


class RowSource(Protocol):
    def read(self, numbers: Ints) -> Batch: ...

    def corruptible_count(self, numbers: Ints) -> int:
        """The loss's denominator for these rows."""


@dataclass(frozen=True)
class SyntheticRows:
    """Uniformly random tokens, for timing without data. The last id is the mask."""

    vocab: int
    length: int

    def read(self, numbers: Ints) -> Batch:
        u = uniform("synthetic", numbers[:, None], np.arange(self.length))
        frame = np.broadcast_to(np.arange(self.length) == 0, u.shape)
        tokenizer = TokenizerInfo(
            file="", fingerprint="", vocab_size=self.vocab, mask_id=self.vocab - 1
        )
        return Batch(
            x0=(u * (self.vocab - 1)).astype(np.int64),
            corruptible=np.ones_like(frame),
            frame=frame,
            attended=None,
            tokenizer=tokenizer,
        )

    def corruptible_count(self, numbers: Ints) -> int:
        return len(numbers) * self.length


class Shard(NamedTuple):
    split: CheckedSplit
    number: int


class Rows:
    """A split of a corpus as an endless sequence of rows, shuffled anew in each epoch.

    The sequence leaves out its `first` rows.
    """

    def __init__(self, corpus: Corpus, split: str, seed: int, first: int = 0) -> None:
        self.corpus = corpus
        self._first = first
        self._seed = seed
        self._counts = corpus.row_counts(split)
        self._places = lru_cache(_STRETCHES_KEPT)(self._shuffle)
        self._splits = corpus.splits(split)

    def __len__(self) -> int:
        return sum(self._counts)

    @cached_property
    def shards(self) -> frozenset[Shard]:
        return frozenset(
            Shard(split, number)
            for split in self._splits
            for number in range(len(split.info.shards))
        )

    def shards_under(self, numbers: Ints) -> list[Shard]:
        """Those that these rows are read from, in an order that is the same in any process."""
        stretches, places = np.divmod(numbers, _SHUFFLED_AT_ONCE)
        located = [self._places(each)[places[stretches == each]] for each in np.unique(stretches)]
        sources, rows = np.concatenate(located).T
        shards = []
        for source, split in enumerate(self._splits):
            own = rows[sources == source]
            if self.corpus.layout == "packed":
                window = self.corpus.length - 2
                needed = split.shards_of_windows(own * window, window)
            else:
                needed = split.shards_of_documents(own)
            shards += [Shard(split, number) for number in sorted(needed)]
        return shards

    def _locate(self, number: int) -> tuple[Split, int]:
        source, row = self._places(number // _SHUFFLED_AT_ONCE)[number % _SHUFFLED_AT_ONCE]
        return self._splits[source], int(row)

    def _shuffle(self, stretch: int) -> Ints:
        """The source and the row [n, 2] of each of a stretch of row numbers."""
        numbers = self._first + stretch * _SHUFFLED_AT_ONCE + np.arange(_SHUFFLED_AT_ONCE)
        sources = np.zeros(len(numbers), np.int64)
        if len(self._splits) > 1:
            # Shuffled, or a row's place in the batch, and so its time, would tell its source.
            period, place = np.divmod(numbers, MIXTURE_PERIOD)
            slot = permute(place, MIXTURE_PERIOD, self._seed, "mixture", period)
            slots = self.corpus.slots
            sources = slots.searchsorted(slot, "right") - 1
            numbers = period * np.diff(slots)[sources] + slot - slots[sources]
        rows = np.empty_like(numbers)
        for source, count in enumerate(self._counts):
            epoch, place = np.divmod(numbers[sources == source], count)
            rows[sources == source] = permute(place, count, self._seed, "order", source, epoch)
        return np.stack([sources, rows], axis=1)

    def read(self, numbers: Ints) -> Batch:
        corpus = self.corpus
        x0 = np.empty((len(numbers), corpus.length), np.int64)
        content = np.zeros(x0.shape, bool)
        fill = _FILLERS[corpus.layout]
        for row, marks, number in zip(x0, content, numbers.tolist(), strict=True):
            split, index = self._locate(number)
            filled = fill(row, split, index, corpus.tokenizer)
            marks[filled] = True
        if x0.max(initial=0) >= corpus.tokenizer.vocab_size:
            folders = " or ".join(map(str, corpus.folders))
            raise damaged(f"a shard in {folders} now holds an id past the vocabulary")
        frame = np.zeros_like(content)
        frame[:, 0] = corpus.layout in ("packed", "padded")
        frame[:, -1] = corpus.layout == "packed"
        return Batch(
            x0,
            corruptible=content | frame if corpus.score_frame else content,
            frame=frame,
            attended=content | frame if corpus.layout == "padded" else None,
            tokenizer=corpus.tokenizer,
        )

    def corruptible_count(self, numbers: Ints) -> int:
        """Packed rows need no reading for it."""
        if self.corpus.layout == "packed":
            return len(numbers) * (self.corpus.length - (0 if self.corpus.score_frame else 2))
        return int(self.read(numbers).corruptible.sum())


# A filler writes one row, and returns the positions that hold data to predict.
_Filler = Callable[[Ints, Split, int, TokenizerInfo], slice | Bools]


def _packed(row: Ints, split: Split, index: int, tokenizer: TokenizerInfo) -> slice:
    row[0] = opening_id(tokenizer)
    row[-1] = tokenizer.eos
    split.read_into(row[1:-1], index * (len(row) - 2))
    return slice(1, -1)


def _padded(row: Ints, split: Split, index: int, tokenizer: TokenizerInfo) -> slice:
    ids = split.document(index)[0][: len(row) - 1]
    row[0] = opening_id(tokenizer)
    row[1 : 1 + len(ids)] = ids
    row[1 + len(ids) :] = tokenizer.eos if tokenizer.pad_id is None else tokenizer.pad_id
    return slice(1, 1 + len(ids))


def _prompted(row: Ints, split: Split, index: int, tokenizer: TokenizerInfo) -> slice:
    ids, prompt_length = split.document(index)
    ids = ids[: len(row)]
    row[: len(ids)] = ids
    row[len(ids) :] = tokenizer.eos
    return slice(max(prompt_length, 1), None)


def _fixed(row: Ints, split: Split, index: int, tokenizer: TokenizerInfo) -> slice | Bools:
    """The prompt, if there is one, is the same grid with its blanks. The others are clues."""
    ids, prompt_length = split.document(index)
    row[:] = ids[prompt_length:]
    return ids[:prompt_length] != row if prompt_length else slice(None)


_FILLERS: dict[Layout, _Filler] = {
    "packed": _packed,
    "padded": _padded,
    "prompted": _prompted,
    "fixed": _fixed,
}
