"""Rows by position: row n of a run is a function of the seed and n, so there is no loader state."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.inspection import tokenizer_problems
from data_pipeline.lengths import length_that_would_do, lost_share, prompt_lengths, whole_lengths
from data_pipeline.manifest import SPLITS, Layout, TokenizerInfo, read_manifest
from data_pipeline.shards import damaged
from data_pipeline.split_reader import Selection, Split
from data_pipeline.stored import fingerprint
from pretrain.data.layouts import FILLER, FRAME, LAYOUTS, PADDING, TEXT, Chat, Row, RowLayout
from pretrain.data.row_order import MIXTURE_PERIOD, DataPosition, Reshuffle, RowOrder
from pretrain.draws import Bools, Floats, Ints, permute, uniform
from pretrain.network.config import Pattern

# The shuffle costs little more for thousands of rows than for one. The largest batch is kept.
_SHUFFLED_AT_ONCE = 2**12
_STRETCHES_KEPT = 2**8 + 2

# What becomes of a document that needs a row of its own, and is longer than one.
Overlong = Literal["cut", "skip"]


@dataclass(frozen=True)
class Batch:
    """Clean rows x0 [B, L]. Only `corruptible` positions are noised, scored and counted.

    `attended` is None where every position is. `frame` marks the BOS and EOS put around a row.
    `filler` marks the EOS after a prompted answer's own, and is None where there is none.
    """

    x0: Ints
    corruptible: Bools
    frame: Bools
    attended: Bools | None
    tokenizer: TokenizerInfo
    filler: Bools | None = None

    @classmethod
    def of(
        cls, rows: Sequence[Row], layout: RowLayout, tokenizer: TokenizerInfo, *, score_frame: bool
    ) -> "Batch":
        """The rows are equally long."""
        shape = (len(rows), len(rows[0].ids) if rows else layout.length)
        roles = np.array([row.roles for row in rows], np.int8).reshape(shape)
        frame = roles == FRAME
        filler = roles == FILLER
        return cls(
            x0=np.array([row.ids for row in rows], np.int64).reshape(shape),
            corruptible=(roles == TEXT) | filler | (frame & score_frame),
            frame=frame,
            attended=roles != PADDING if layout.has_padding else None,
            tokenizer=tokenizer,
            filler=filler if filler.any() else None,
        )

    @property
    def text(self) -> Bools:
        """The scored positions that hold the data's own tokens: neither frame nor filler."""
        text = self.corruptible & ~self.frame
        return text if self.filler is None else text & ~self.filler

    @property
    def length(self) -> int:
        return self.x0.shape[1]

    def with_mask_id(self, mask_id: int | None) -> "Batch":
        """Return the batch as a model sees it.

        The published DUO takes our mask's for one more token.
        """
        return replace(self, tokenizer=self.tokenizer.model_copy(update={"mask_id": mask_id}))


def in_parts(numbers: Ints, size: int = 256) -> list[Ints]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def opening_id(tokenizer: TokenizerInfo) -> int:
    """Return the token that starts a row: BOS, or EOS for a tokenizer that has none."""
    return tokenizer.eos if tokenizer.bos_id is None else tokenizer.bos_id


def row_layout(layout: Layout, length: int, tokenizer: TokenizerInfo) -> RowLayout:
    pad = tokenizer.eos if tokenizer.pad_id is None else tokenizer.pad_id
    return LAYOUTS[layout](length, bos=opening_id(tokenizer), eos=tokenizer.eos, pad=pad)


def _slots(weights: Sequence[float]) -> Ints:
    """Of each period's rows, folder i has those from slots[i] up to slots[i + 1]."""
    bounds = np.cumsum([0, *np.array(weights) / np.sum(weights)])
    slots = np.rint(bounds * MIXTURE_PERIOD).astype(int)
    if (np.diff(slots) == 0).any():
        raise UserError(f"each weight of a mixture must be at least 1/{MIXTURE_PERIOD} of all")
    return slots


class Corpus:
    """One prepared folder, or a weighted mixture of several, cut into rows of `length`.

    A document that is too long for its row is cut, unless `overlong` is "skip". One whose prompt
    fills the row has nothing to score, and gets no row. Only a run that began with such rows
    `keeps_unscored_rows`, since they are part of its order.

    With `unique_tokens`, training has a fixed sample of each folder's rows, whatever the seed. A
    smaller sample lies within a larger one.
    """

    def __init__(
        self,
        folders: Sequence[Path],
        weights: Sequence[float],
        length: int,
        score_frame: bool,
        *,
        overlong: Overlong | None = None,
        unique_tokens: int | None = None,
        keeps_unscored_rows: bool = False,
    ) -> None:
        self.unique_tokens = unique_tokens
        self.overlong = overlong
        self.keeps_unscored_rows = keeps_unscored_rows
        self.folders = list(folders)
        self.length = length
        self.score_frame = score_frame
        self.trained_on_documents = 0
        # Whether the model has trained on a folder that could not be searched for this text.
        self.training_data_is_gone = False
        self.manifests = [read_manifest(folder) for folder in folders]
        self.tokenizer = self.manifests[0].tokenizer
        self.layout = self.manifests[0].layout
        template = self.manifests[0].settings.get("chat_template")
        for folder, manifest in zip(folders, self.manifests, strict=True):
            if manifest.tokenizer.fingerprint != self.tokenizer.fingerprint:
                problem = "were prepared with different tokenizers"
            elif manifest.layout != self.layout:
                problem = f"have different layouts ({self.layout} and {manifest.layout})"
            elif manifest.settings.get("chat_template") != template:
                problem = "were prepared with different chat templates"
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
        tokens = sum(manifest.splits["train"].tokens for manifest in self.manifests)
        self.share_used = (unique_tokens or tokens) / max(tokens, 1)
        if self.share_used > 1:
            raise UserError(
                f"data.unique_tokens is {unique_tokens:,}, and the data has only {tokens:,}"
            )
        self.slots = _slots(weights or [1.0] * len(folders))
        self._splits: dict[str, list[Split]] = {}
        self._left_out: dict[str, list[Ints]] = {}

    @cached_property
    def row_layout(self) -> RowLayout:
        return row_layout(self.layout, self.length, self.tokenizer)

    def splits(self, name: str) -> list[Split]:
        """Return each folder's split. All readers share them, so a shard is checked once."""
        if name not in self._splits:
            self._splits[name] = [
                Split(folder, manifest.splits[name])
                for folder, manifest in zip(self.folders, self.manifests, strict=True)
            ]
        return self._splits[name]

    def left_out(self, name: str) -> list[Ints]:
        """Return for each folder the sorted numbers of the documents that get no row."""
        if name not in self._left_out:
            self._left_out[name] = [self._without_a_row(split) for split in self.splits(name)]
        return self._left_out[name]

    def _without_a_row(self, split: Split) -> Ints:
        if self.overlong == "skip":
            return self._too_long(split)
        if self.row_layout.has_answers and not self.keeps_unscored_rows:
            return np.flatnonzero(prompt_lengths(split) >= self.length)
        return np.empty(0, np.int64)

    def _too_long(self, split: Split) -> Ints:
        if self.layout in ("packed", "fixed"):
            return np.empty(0, np.int64)
        return np.flatnonzero(whole_lengths(split) > self.row_layout.room)

    @property
    def loses_held_out_text(self) -> bool:
        return any(len(self._too_long(split)) for split in self.splits("validation"))

    def require_whole_documents(self, name: str, remedy: Callable[[int], str]) -> None:
        """Refuse documents that are too long, unless the user has said what becomes of them.

        `remedy` is given the row length that would hold every document of the split.
        """
        for split in self.splits(name) if self.overlong is None else ():
            if count := len(self._too_long(split)):
                lost = lost_share(split, self.row_layout.room)
                share = f"{lost:.1%}" if lost >= 0.001 else "some"
                enough = int(whole_lengths(split).max()) + len(self.row_layout.opening)
                raise UserError(
                    f"{count:,} of the {split.info.documents:,} {name} documents in {split.folder} "
                    f"are too long for rows of {self.length} tokens, which would lose {share} of "
                    f"the text to predict; {remedy(enough)}"
                )

    def later_tokens_in_sight(self, pattern: Pattern) -> int:
        """Return the most tokens of later turns that a model sees as it predicts a held-out answer.

        They show where the answer ends, and may give more of it away.
        """
        reach = self.length if pattern.kind == "full" else pattern.block_length
        return reach - 1 if self._has_later_turns else 0

    @cached_property
    def _has_later_turns(self) -> bool:
        if self.layout != "chat":
            return False
        for split in self.splits("validation"):
            for shard in split.shards():
                assert shard.is_answer is not None
                answers = np.count_nonzero(np.diff(shard.is_answer, prepend=0) > 0)
                if answers > len(shard):
                    return True
        return False

    def without_trained_on(self, documents: Sequence[Ints]) -> "Corpus":
        """Return a corpus, of another fingerprint, without these validation documents."""
        pairs = zip(self.splits("validation"), documents, strict=True)
        kept: list[Split] = [Selection(split, left_out=own) for split, own in pairs]
        other = copy(self)
        other.trained_on_documents = sum(map(len, documents))
        other.manifests = [
            manifest.model_copy(update={"splits": manifest.splits | {"validation": split.info}})
            for manifest, split in zip(self.manifests, kept, strict=True)
        ]
        other._splits = self._splits | {"validation": kept}
        other._left_out = {}
        return other

    def reweighted(self, weights: Sequence[float]) -> "Corpus":
        other = copy(self)
        other.slots = _slots(weights or [1.0] * len(self.folders))
        return other

    def with_length(self, length: int) -> "Corpus":
        other = copy(self)
        other.length = length
        other._left_out = {}
        other.row_layout = row_layout(self.layout, length, self.tokenizer)
        return other

    def parts(self) -> list["Corpus"]:
        """Return a corpus for each folder."""
        parts = []
        for number, folder in enumerate(self.folders):
            part = Corpus([folder], [], self.length, self.score_frame, overlong=self.overlong)
            part.training_data_is_gone = self.training_data_is_gone
            part.keeps_unscored_rows = self.keeps_unscored_rows
            part.manifests = [self.manifests[number]]
            part._splits = {name: [self.splits(name)[number]] for name in SPLITS}
            parts.append(part)
        return parts

    @property
    def fingerprint(self) -> str:
        each = [manifest.fingerprint for manifest in self.manifests]
        return each[0] if len(each) == 1 else fingerprint([each, self.slots.tolist()])

    def row_counts(self, split: str) -> list[int]:
        """Return the rows of each folder that are used."""
        counts = self.whole_row_counts(split)
        return [round(self.share_used * n) for n in counts] if split == "train" else counts

    def whole_row_counts(self, split: str) -> list[int]:
        infos = [manifest.splits[split] for manifest in self.manifests]
        if self.layout == "packed":
            return [info.tokens // self.row_layout.room for info in infos]
        left_out = self.left_out(split)
        return [info.documents - len(own) for info, own in zip(infos, left_out, strict=True)]

    def reshuffle_at(self, position: DataPosition, seed: int) -> Reshuffle:
        """Return a new shuffle that starts at this position in the order of these weights."""
        taken = RowOrder(position, self.slots, self.row_counts("train")).taken_before(position.row)
        unread = np.rint(taken - self._rows_read(position)).astype(int).tolist()
        return Reshuffle(row=position.row, seed=seed, taken=taken, unread=unread)

    def _rows_read(self, end: DataPosition) -> Floats:
        if not end.turns:
            return end.row * np.diff(self.slots) / MIXTURE_PERIOD
        taken = RowOrder(end, self.slots, self.row_counts("train")).taken_before(end.row)
        return np.array(taken, float) - (end.turns[-1].unread or 0)

    def passes(self, end: DataPosition) -> Floats:
        """Return how often a run that ends there has gone over each folder's rows."""
        return self._rows_read(end) / np.maximum(self.row_counts("train"), 1)

    def epochs(self, end: DataPosition) -> list[float]:
        """Return how often it has seen each folder's text, where exact copies are one text."""
        return (self.passes(end) / self.distinct_shares).tolist()

    @property
    def distinct_shares(self) -> Floats:
        """A sample of the rows has fewer copies among them, in proportion if they come in pairs."""
        copied = np.array([manifest.copied_share or 0.0 for manifest in self.manifests])
        return 1 - copied * self.share_used

    def require_sound_tokenizer(self) -> None:
        """The first folder's is copied into every checkpoint and model."""
        if problems := tokenizer_problems(self.folders[0], self.manifests[0]):
            raise damaged(problems[0])

    def require(self, split: str, rows: int, remedy: str) -> None:
        frame = len(self.row_layout.opening)
        for number, count in enumerate(self.row_counts(split)):
            folder = self.folders[number]
            documents = self.manifests[number].splits[split].documents
            if split == "train" and self.unique_tokens:
                # No document is to blame.
                documents = 0
            if count < rows <= documents and self.overlong == "skip":
                raise UserError(
                    f"in the {split} split of {folder}, only {count:,} of {documents:,} documents "
                    f"fit rows of {self.length} tokens, and at least {rows:,} are needed; "
                    f"{length_that_would_do(self.splits(split)[number], frame)}"
                )
            if count < rows <= documents and self.row_layout.has_answers:
                raise UserError(
                    f"in the {split} split of {folder}, {documents - count:,} of {documents:,} "
                    f"prompts fill the row of {self.length} tokens, so no answer is left to score "
                    f"there; {length_that_would_do(self.splits(split)[number], frame)}"
                )
            if count < rows:
                raise UserError(
                    f"too little data: the {split} split of {folder} gives {count:,} rows of "
                    f"{self.length} tokens, and needs at least {rows:,}; {remedy}"
                )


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
    split: Split
    number: int


class Rows:
    """A split of a corpus as an endless sequence of rows, shuffled anew in each epoch.

    It begins at the first row of the seed's order, unless it has another `start`.
    """

    def __init__(
        self, corpus: Corpus, split: str, seed: int, start: DataPosition | None = None
    ) -> None:
        start = start or DataPosition(seed=seed)
        self.corpus = corpus
        self._first = start.row
        self._counts = corpus.row_counts(split)
        self._whole_counts = corpus.whole_row_counts(split)
        self._order = RowOrder(start, corpus.slots, self._counts)
        self._places = lru_cache(_STRETCHES_KEPT)(self._shuffle)
        self._splits = corpus.splits(split)
        # For each document that is left out, the number of rows before it.
        self._gaps = [own - np.arange(len(own)) for own in corpus.left_out(split)]

    def __len__(self) -> int:
        return sum(self._counts)

    @cached_property
    def shards(self) -> frozenset[Shard]:
        return frozenset(
            Shard(split, number)
            for split in self._splits
            for number in range(len(split.info.shards))
        )

    def places(self, numbers: Ints) -> Ints:
        """Return [n, 2]: each row's folder, and its window or document in that split."""
        stretches, within = np.divmod(numbers, _SHUFFLED_AT_ONCE)
        places = np.empty((len(numbers), 2), np.int64)
        for stretch in np.unique(stretches).tolist():
            places[stretches == stretch] = self._places(stretch)[within[stretches == stretch]]
        return places

    def shards_under(self, numbers: Ints) -> list[Shard]:
        """Return the shards that these rows are read from, in an order that is the same in any
        process.
        """
        sources, rows = self.places(numbers).T
        shards = []
        for source, split in enumerate(self._splits):
            own = rows[sources == source]
            if self.corpus.layout == "packed":
                window = self.corpus.row_layout.room
                needed = split.shards_of_windows(own * window, window)
            else:
                needed = split.shards_of_documents(own)
            shards += [Shard(split, number) for number in sorted(needed)]
        return shards

    def _shuffle(self, stretch: int) -> Ints:
        """Return the `places` of a stretch of row numbers."""
        numbers = self._first + stretch * _SHUFFLED_AT_ONCE + np.arange(_SHUFFLED_AT_ONCE)
        sources, rows = self._order.rows(numbers)
        for source, gaps in enumerate(self._gaps):
            own = rows[sources == source]
            if self._counts[source] < self._whole_counts[source]:
                own = permute(own, self._whole_counts[source], "unique tokens", source)
            rows[sources == source] = own + gaps.searchsorted(own, "right")
        return np.stack([sources, rows], axis=1)

    def _row(self, split: Split, index: int) -> Row:
        layout = self.corpus.row_layout
        if self.corpus.layout == "packed":
            window = np.empty(layout.room, np.int64)
            split.read_into(window, index * layout.room)
            return layout.row(given=[], text=window)
        ids, prompt_length = split.document(index)
        if isinstance(layout, Chat):
            return layout.conversation(ids, is_answer=split.answers(index))
        return layout.row(given=ids[:prompt_length], text=ids[prompt_length:])

    def read(self, numbers: Ints) -> Batch:
        corpus = self.corpus
        places = self.places(numbers).tolist()
        rows = [self._row(self._splits[source], index) for source, index in places]
        batch = Batch.of(rows, corpus.row_layout, corpus.tokenizer, score_frame=corpus.score_frame)
        if batch.x0.max(initial=0) >= corpus.tokenizer.vocab_size:
            folders = " or ".join(map(str, corpus.folders))
            raise damaged(f"a shard in {folders} now holds an id past the vocabulary")
        return batch

    def corruptible_count(self, numbers: Ints) -> int:
        """Return the loss's denominator for these rows. Packed rows need no reading for it."""
        corpus = self.corpus
        if corpus.layout == "packed":
            return len(numbers) * (corpus.length if corpus.score_frame else corpus.row_layout.room)
        return int(self.read(numbers).corruptible.sum())


RowSource = Rows | SyntheticRows
