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
from data_pipeline.sifting import Part, Sieve, sift
from data_pipeline.splitting import Inputs
from data_pipeline.stored import read_json, write_json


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

    # Whether each document of the training split, and then of the validation split, is held out.
    in_train = sum(shard.documents for shard in train)
    in_validation = sum(shard.documents for shard in validation)
    held_out = np.repeat([False, True], [in_train, in_validation])
    if settings["val_last"]:
        first = _start_of_last(out, train, settings["val_last"], is_chat=layout == "chat")
        held_out[first:] = True
    elif repeating.any():
        held_out[in_train:] = ~repeating
    elif inputs.fills_splits and not validation:
        held_out = _copies_of_last_document(out, train)
    elif inputs.fills_splits and not train:
        held_out[:] = False
    training = _parts("train", train + validation, ~held_out)
    if repeating.any():
        # The documents that go back come after the other training text of their task.
        training.sort(key=lambda part: part.file)
    sifted = sift(sieve, training, deduplicate="deduplicate" in settings)
    skipped += Counter(sifted.removed)
    parts = {
        "train": [part for part in sifted.kept if part.chosen.any()],
        "validation": _parts("validation", train + validation, held_out),
    }
    if training and not parts["train"]:
        raise UserError("every training document overlaps the inputs of --exclude; name others")
    with ThreadPoolExecutor(threads) as pool:
        shards = {split: list(pool.map(partial(_shard_of, out), parts[split])) for split in SPLITS}

    manifest = Manifest(
        layout=layout,
        tokenizer=tokenizer,
        splits={split: SplitInfo.of(shards[split]) for split in SPLITS},
        copied_share=sifted.copied_share,
        unknown_tokens=sum(receipt.unknown_tokens for receipt in receipts),
        skipped=dict(sorted(skipped.items())),
        text_fields=sorted({field for receipt in receipts for field in receipt.text_fields}),
        settings=settings,
    )
    moves = [
        (part.shard.file if part.chosen.all() else f"{WORK}/{part.file}", part.file)
        for part in parts["train"] + parts["validation"]
    ]
    write_json(journal_path(out), {"moves": moves, "manifest": manifest.model_dump()})


def replay_journal(out: Path) -> None:
    """Carry the journal out. Doing so again after a kill gives the same folder."""
    journal = read_json(journal_path(out))
    for split in SPLITS:
        (out / split).mkdir(exist_ok=True)
    for source, destination in journal["moves"]:
        if source != destination and (out / source).exists():
            (out / source).replace(out / destination)
    for split in SPLITS:
        listed = {out / shard["file"] for shard in journal["manifest"]["splits"][split]["shards"]}
        for emptied in set((out / split).glob("*.arrow")) - listed:
            emptied.unlink()
    write_json(out / MANIFEST, journal["manifest"])
    shutil.rmtree(out / WORK, ignore_errors=True)


def _parts(split: str, shards: Sequence[ShardInfo], chosen: Bools) -> list[Part]:
    """Return what each shard gives to the split, which gets the `chosen` of all their documents."""
    starts = offsets_of([shard.documents for shard in shards])
    parts = []
    for shard, own in zip(shards, np.split(chosen, starts[1:-1]), strict=True):
        origin, name = shard.file.split("/")
        if origin == "validation" and split == "train":
            name = name.replace("-", "-repeating-")
        if own.any():
            parts.append(Part(f"{split}/{name}", shard, chosen=own))
    return parts


def _shard_of(out: Path, part: Part) -> ShardInfo:
    """A shard that is chosen whole is only renamed. Any other is written anew, under WORK."""
    if part.chosen.all():
        return part.shard.model_copy(update={"file": part.file})
    return write_shard(out / WORK, part.file, read_shard(out / part.shard.file).select(part.chosen))


def _start_of_last(out: Path, train: Sequence[ShardInfo], count: int, *, is_chat: bool) -> int:
    """Return the document with which the last `count` records begin. A conversation counts once."""
    starts = np.arange(sum(shard.documents for shard in train))
    if is_chat:
        numbers = [read_shard(out / shard.file).answer_numbers for shard in train]
        starts = np.flatnonzero(np.concatenate([each == 0 for each in numbers]))
    if count >= len(starts):
        raise UserError(
            f"--val-last {count:,} leaves nothing to train on: there are {len(starts):,} documents"
        )
    return int(starts[-count])


def _copies_of_last_document(out: Path, train: Sequence[ShardInfo]) -> Bools:
    """Choose a split for a corpus so small that the default fraction met no document."""
    shards = [read_shard(out / shard.file) for shard in train]
    final = shards[-1]
    # All the answers to the last question, or to a conversation's first, go together.
    earlier_answers = 0 if final.answer_numbers is None else int(final.answer_numbers[-1])
    ids, given = final.document(len(final) - 1 - earlier_answers)
    end = given or None
    last = ids[:end]
    documents = (shard[index] for shard in shards for index in range(len(shard)))
    is_copy = np.array([np.array_equal(each[:end], last) for each in documents])
    return np.zeros_like(is_copy) if is_copy.all() else is_copy
