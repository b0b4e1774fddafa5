"""The last step of a preparation: from the tasks' receipts to the manifest."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from data_pipeline.shards import read_shard, write_shard
from data_pipeline.stored import read_json, write_json

Choice = dict[str, NDArray[np.bool_]]


def journal_path(out: Path) -> Path:
    return out / WORK / "journal.json"


def write_journal(
    out: Path,
    receipts: Sequence[Receipt],
    layout: Layout,
    tokenizer: TokenizerInfo,
    settings: dict[str, Any],
    *,
    fill_splits: bool,
) -> None:
    """Decide the manifest and the renames that lead to it, changing no finished shard yet.

    `fill_splits` mends a split that came out empty because the corpus is very small.
    """
    train, validation = ([s for r in receipts for s in r.shards[split]] for split in SPLITS)
    skipped = sum((Counter(receipt.skipped) for receipt in receipts), Counter[str]())
    if not train and not validation:
        counts = ", ".join(f"{count:,} {what}" for what, count in skipped.items())
        raise UserError(
            f"the inputs hold no text (skipped: {counts or 'nothing'}); "
            "check the files and --text-field"
        )
    choice: Choice = {}
    moves: list[tuple[str, str]] = []
    kept: list[ShardInfo] = []
    if settings["val_last"]:
        choice = _last_documents(train, settings["val_last"])
    elif fill_splits and not validation:
        choice = _copies_of_last_document(out, train)
    elif fill_splits and not train:
        moves = [(s.file, s.file.replace("validation/", "train/")) for s in validation]
        kept = [
            s.model_copy(update={"file": to}) for s, (_, to) in zip(validation, moves, strict=True)
        ]
        validation = []
    for shard in train:
        held_out = choice.get(shard.file)
        moved = shard.file.replace("train/", "validation/")
        if held_out is None:
            kept.append(shard)
        elif held_out.all():
            moves.append((shard.file, moved))
            validation.append(shard.model_copy(update={"file": moved}))
        else:
            documents = read_shard(out / shard.file)
            kept.append(write_shard(out / WORK, shard.file, documents.select(~held_out)))
            validation.append(write_shard(out / WORK, moved, documents.select(held_out)))
            moves += [(f"{WORK}/{name}", name) for name in (shard.file, moved)]
    manifest = Manifest(
        layout=layout,
        tokenizer=tokenizer,
        splits={"train": SplitInfo.of(kept), "validation": SplitInfo.of(validation)},
        unknown_tokens=sum(receipt.unknown_tokens for receipt in receipts),
        skipped=dict(sorted(skipped.items())),
        text_fields=sorted({field for receipt in receipts for field in receipt.text_fields}),
        settings=settings,
    )
    write_json(journal_path(out), {"moves": moves, "manifest": manifest.model_dump()})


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


def _last_documents(train: Sequence[ShardInfo], count: int) -> Choice:
    total = sum(shard.documents for shard in train)
    if count >= total:
        raise UserError(
            f"--val-last {count:,} leaves nothing to train on: there are {total:,} documents"
        )
    choice = {}
    for shard in reversed(train):
        if count > 0:
            choice[shard.file] = np.arange(shard.documents) >= shard.documents - count
        count -= shard.documents
    return choice


def _copies_of_last_document(out: Path, train: Sequence[ShardInfo]) -> Choice:
    """For a corpus so small that the default fraction met no document."""
    shards = {shard.file: read_shard(out / shard.file) for shard in train}
    final = shards[train[-1].file]
    last = final[len(final) - 1]
    choice = {
        file: np.array([np.array_equal(documents[i], last) for i in range(len(documents))])
        for file, documents in shards.items()
    }
    if all(copies.all() for copies in choice.values()):
        return {}
    return {file: copies for file, copies in choice.items() if copies.any()}
