"""The last step of a preparation: from the tasks' receipts to the manifest."""

import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
from data_pipeline.sifting import Sieve, sift
from data_pipeline.splitting import Inputs
from data_pipeline.stored import read_json, write_json

# By a shard's file name: which of its documents go to the other split.
Choice = dict[str, Bools]
_SIFTED = "sifted"


def journal_path(out: Path) -> Path:
    return out / WORK / "journal.json"


def write_journal(
    out: Path,
    receipts: Sequence[Receipt],
    *,
    layout: Layout,
    tokenizer: TokenizerInfo,
    settings: dict[str, Any],
    inputs: Inputs,
    repeating: Bools,
    sieve: Sieve,
    threads: int,
) -> None:
    """Decide the manifest and the renames that lead to it, changing no finished shard yet.

    `repeating` marks the validation documents that go back to training, and may be empty.
    """
    train = []
    validation = []
    skipped = Counter(inputs.skipped)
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

    choice: Choice = {}
    if settings["val_last"]:
        choice = _last_records(out, train, settings["val_last"], is_chat=layout == "chat")
    elif repeating.any():
        choice = _by_shard(validation, repeating)
    elif inputs.fills_splits and not validation:
        choice = _copies_of_last_document(out, train)
    elif inputs.fills_splits and not train:
        choice = {shard.file: np.ones(shard.documents, bool) for shard in validation}
    shards, moves = _change_sides(out, [*train, *validation], choice)
    if repeating.any():
        # The documents that go back come after the other training text of their task.
        shards.sort(key=lambda shard: shard.file)

    sources = {destination: source for source, destination in moves}
    train = [shard for shard in shards if shard.file.startswith("train")]
    placed = [(shard, out / sources.get(shard.file, shard.file)) for shard in train]
    sifted = sift(sieve, placed, deduplicate="deduplicate" in settings)
    skipped += Counter(sifted.removed)
    if train and not any(kept.any() for kept in sifted.kept):
        raise UserError("every training document overlaps the inputs of --exclude; name others")
    with ThreadPoolExecutor(threads) as pool:
        thinned = list(pool.map(partial(_thinned, out), placed, sifted.kept))

    manifest = Manifest(
        layout=layout,
        tokenizer=tokenizer,
        splits={
            "train": SplitInfo.of([shard for shard in thinned if shard.documents]),
            "validation": SplitInfo.of([s for s in shards if s.file.startswith("validation")]),
        },
        copied_share=sifted.copied_share,
        unknown_tokens=sum(receipt.unknown_tokens for receipt in receipts),
        skipped=dict(sorted(skipped.items())),
        text_fields=sorted({field for receipt in receipts for field in receipt.text_fields}),
        settings=settings,
    )
    for before, after in zip(train, thinned, strict=True):
        if after != before:
            moves.append((f"{WORK}/{_SIFTED}/{after.file}", after.file))
    write_json(journal_path(out), {"moves": moves, "manifest": manifest.model_dump()})


def replay_journal(out: Path) -> None:
    """Carry the journal out. Doing so again after a kill gives the same folder."""
    journal = read_json(journal_path(out))
    for split in SPLITS:
        (out / split).mkdir(exist_ok=True)
    for source, destination in journal["moves"]:
        if (out / source).exists():
            (out / source).replace(out / destination)
    listed = {shard["file"] for shard in journal["manifest"]["splits"]["train"]["shards"]}
    for path in (out / "train").glob("*.arrow"):
        if f"train/{path.name}" not in listed:
            path.unlink()
    write_json(out / MANIFEST, journal["manifest"])
    shutil.rmtree(out / WORK, ignore_errors=True)


def _thinned(out: Path, placed: tuple[ShardInfo, Path], kept: Bools) -> ShardInfo:
    """A shard that loses documents is written anew under WORK."""
    shard, path = placed
    if kept.all():
        return shard
    if not kept.any():
        return shard.model_copy(update={"documents": 0})
    return write_shard(out / WORK / _SIFTED, shard.file, read_shard(path).select(kept))


def _change_sides(
    out: Path, before: Sequence[ShardInfo], choice: Choice
) -> tuple[list[ShardInfo], list[tuple[str, str]]]:
    """Return the final shards of both splits, and the renames (from, to) that put them in place.

    A shard chosen whole is renamed. One chosen in part is written anew, as two, under WORK.
    """
    shards = []
    moves = []
    for shard in before:
        chosen = choice.get(shard.file)
        moved = _name_in_other_split(shard.file)
        if chosen is None or not chosen.any():
            shards.append(shard)
        elif chosen.all():
            shards.append(shard.model_copy(update={"file": moved}))
            moves.append((shard.file, moved))
        else:
            documents = read_shard(out / shard.file)
            for file, part in ((shard.file, ~chosen), (moved, chosen)):
                shards.append(write_shard(out / WORK, file, documents.select(part)))
                moves.append((f"{WORK}/{file}", file))
    return shards, moves


def _name_in_other_split(file: str) -> str:
    split, name = file.split("/")
    return f"validation/{name}" if split == "train" else f"train/{name.replace('-', '-repeating-')}"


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
