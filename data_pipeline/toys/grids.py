"""Write rows of equal length as a prepared folder."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.manifest import MANIFEST, Manifest, SplitInfo
from data_pipeline.shards import Array, Documents, offsets_of, write_shard
from data_pipeline.stored import write_json
from data_pipeline.vocabulary.backends import TokenizersBackend
from data_pipeline.vocabulary.loading import Vocabulary, describe

BLANK = "_"


def grid_vocabulary(symbols: Sequence[str]) -> Vocabulary:
    """Id 0 is the blank, which any other text reads as. The symbols follow in order."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    ids = {symbol: index for index, symbol in enumerate([BLANK, *symbols])}
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=BLANK))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if all(len(symbol) == 1 for symbol in symbols):
        each_character = pre_tokenizers.Split(Regex("."), behavior="isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, each_character])
        tokenizer.decoder = decoders.Fuse()
    backend = TokenizersBackend(tokenizer.to_str().encode())
    return describe(backend, config={})


def require_room(out: Path, *, count: int, held_out: int) -> None:
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; choose another --out")
    if held_out < 1:
        raise UserError(f"--val-last must be at least 1, not {held_out}")
    if held_out >= count:
        raise UserError(f"--val-last {held_out:,} leaves nothing of {count:,} rows to train on")


def write_grids(
    out: Path,
    vocabulary: Vocabulary,
    *,
    answers: Array,
    puzzles: Array | None = None,
    held_out: int,
    task: str,
    **more_settings: object,
) -> Manifest:
    """A document is its puzzle, if any, and then its answer. The last rows are for validation."""
    require_room(out, count=len(answers), held_out=held_out)
    rows = answers if puzzles is None else np.hstack([puzzles, answers])
    length = answers.shape[1]
    splits = {}
    for name, part in (("train", rows[:-held_out]), ("validation", rows[-held_out:])):
        documents = Documents(
            ids=part.astype(vocabulary.info.dtype).ravel(),
            offsets=offsets_of(np.full(len(part), rows.shape[1])),
            text_bytes=np.zeros(len(part), np.int64),
            prompt_lengths=None if puzzles is None else np.full(len(part), length),
        )
        shard = write_shard(out, f"{name}/000000-00000.arrow", documents)
        splits[name] = SplitInfo.of([shard])
    vocabulary.save(out)
    settings = {"task": task, "length": length, **more_settings}
    manifest = Manifest(layout="fixed", tokenizer=vocabulary.info, splits=splits, settings=settings)
    write_json(out / MANIFEST, manifest.model_dump())
    return manifest
