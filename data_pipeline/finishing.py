"""The last step of a preparation: from the tasks' receipts to the manifest."""

import shutil
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.job import WORK, Receipt
from data_pipeline.manifest import (
    MANIFEST,
    SPLITS,
    Layout,
    Manifest,
    ShardInfo,
    SplitInfo,
    TokenizerInfo,
)
from data_pipeline.shards import Bools, offsets_of, read_shard, write_shard
from data_pipeline.stored import read_json, write_json

# By a shard's file name: which of its documents go to the other split.
Choice = dict[str, Bools]


@dataclass(frozen=True)
class _Arrangement:
    """The final shards of each split, and the renames (from, to) that put them in place."""

    train: list[ShardInfo]
    validation: list[ShardInfo]
    moves: list[tuple[str, str]]


def journal_path(out: Path) -> Path:
    return out / WORK / "journal.json"


def write_journal(
    out: Path,
    receipts: Sequence[Receipt],
    *,
    layout: Layout,
    tokenizer: TokenizerInfo,
    settings: dict[str, Any],
    fill_splits: bool,
    repeating: Bools,
    skipped_files: Mapping[str, int],
) -> None:
    """Decide the manifest and the renames that lead to it, changing no finished shard yet.

    `fill_splits` mends a split that came out empty because the corpus is very small.
    `repeating` marks the validation documents that go back to training, and may be empty.
    """
    train = []
    validation = []
    skipped = Counter(skipped_files)
    for receipt in receipts:
        train += receipt.shards["train"]
        validation += receipt.shards["validation"]
        skipped += Counter(receipt.skipped)
    if not train and not validation:
        counts = ", ".join(f"{count:,} {what}" for what, count in skipped.items())
        raise UserError(
            f"the inputs hold no text (skipped: {counts or 'nothing'}); "
            "check the files and --text-field"
        )

    arrangement = _Arrangement(train=train, validation=validation, moves=[])
    if settings["val_last"]:
        last = _last_records(out, train, settings["val_last"], is_chat=layout == "chat")
        arrangement = _hold_out(out, arrangement, last)
    elif repeating.any():
        arrangement = _give_back(out, arrangement, _by_shard(validation, repeating))
    elif fill_splits and not validation:
        arrangement = _hold_out(out, arrangement, _copies_of_last_document(out, train))
    elif fill_splits and not train:
        everything = np.ones(SplitInfo.of(validation).documents, bool)
        arrangement = _give_back(out, arrangement, _by_shard(validation, everything))

    manifest = Manifest(
        layout=layout,
        tokenizer=tokenizer,
        splits={
            "train": SplitInfo.of(arrangement.train),
            "validation": SplitInfo.of(arrangement.validation),
        },
        unknown_tokens=sum(receipt.unknown_tokens for receipt in receipts),
        skipped=dict(sorted(skipped.items())),
        text_fields=sorted({field for receipt in receipts for field in receipt.text_fields}),
        settings=settings,
    )
    write_json(journal_path(out), {"moves": arrangement.moves, "manifest": manifest.model_dump()})


def replay_journal(out: Path) -> None:
    """Carry the journal out. Doing so again after a kill gives the same folder."""
    journal = read_json(journal_path(out))
    for split in SPLITS:
        (out / split).mkdir(exist_ok=True)
    for source, destination in journal["moves"]:
        if (out / source).exists():
            (out / source).replace(out / destination)
    write_json(out / MANIFEST, journal["manifest"])
    shutil.rmtree(out / WORK, ignore_errors=True)


def _hold_out(out: Path, before: _Arrangement, choice: Choice) -> _Arrangement:
    def new_name(file: str) -> str:
        return file.replace("train/", "validation/")

    kept, moved, moves = _take(out, before.train, choice, new_name)
    return _Arrangement(train=kept, validation=[*before.validation, *moved], moves=moves)


def _give_back(out: Path, before: _Arrangement, choice: Choice) -> _Arrangement:
    """The documents come after the other training text of their task."""

    def new_name(file: str) -> str:
        return file.replace("validation/", "train/").replace("-", "-repeating-")

    kept, moved, moves = _take(out, before.validation, choice, new_name)
    train = sorted([*before.train, *moved], key=lambda shard: shard.file)
    return _Arrangement(train=train, validation=kept, moves=moves)


def _take(
    out: Path, shards: Sequence[ShardInfo], choice: Choice, new_name: Callable[[str], str]
) -> tuple[list[ShardInfo], list[ShardInfo], list[tuple[str, str]]]:
    """Return the shards that stay, those of the chosen documents, and the renames that make them.

    A shard chosen whole is renamed. One chosen in part is written anew, as two, under WORK.
    """
    kept = []
    taken = []
    moves = []
    for shard in shards:
        chosen = choice.get(shard.file)
        moved = new_name(shard.file)
        if chosen is None or not chosen.any():
            kept.append(shard)
        elif chosen.all():
            taken.append(shard.model_copy(update={"file": moved}))
            moves.append((shard.file, moved))
        else:
            documents = read_shard(out / shard.file)
            kept.append(write_shard(out / WORK, shard.file, documents.select(~chosen)))
            taken.append(write_shard(out / WORK, moved, documents.select(chosen)))
            moves.append((f"{WORK}/{shard.file}", shard.file))
            moves.append((f"{WORK}/{moved}", moved))
    return kept, taken, moves


def _by_shard(shards: Sequence[ShardInfo], chosen: Bools) -> Choice:
    starts = offsets_of([shard.documents for shard in shards])
    parts = np.split(chosen, starts[1:-1])
    return {shard.file: part for shard, part in zip(shards, parts, strict=True)}


def _last_records(out: Path, train: Sequence[ShardInfo], count: int, *, is_chat: bool) -> Choice:
    """A conversation counts once, and all its answers go together."""
    documents = sum(shard.documents for shard in train)
    starts = np.arange(documents)
    if is_chat:
        numbers = [read_shard(out / shard.file).answer_numbers for shard in train]
        starts = np.flatnonzero(np.concatenate([each == 0 for each in numbers]))
    if count >= len(starts):
        raise UserError(
            f"--val-last {count:,} leaves nothing to train on: there are {len(starts):,} documents"
        )
    return _by_shard(train, np.arange(documents) >= starts[-count])


def _copies_of_last_document(out: Path, train: Sequence[ShardInfo]) -> Choice:
    """Choose a split for a corpus so small that the default fraction met no document."""
    shards = {shard.file: read_shard(out / shard.file) for shard in train}
    final = shards[train[-1].file]
    last = final[len(final) - 1]
    numbers = final.answer_numbers
    if numbers is not None:
        # All the answers after the last conversation's first question go together.
        ids, given = final.document(len(final) - 1 - int(numbers[-1]))
        last = ids[:given]
    end = None if numbers is None else len(last)
    choice = {}
    for file, documents in shards.items():
        is_copy = [np.array_equal(documents[index][:end], last) for index in range(len(documents))]
        choice[file] = np.array(is_copy)
    if all(copies.all() for copies in choice.values()):
        return {}
    return choice
