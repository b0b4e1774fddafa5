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

    tokenizer = Tokenizer(models.WordLevel({s: i for i, s in enumerate([BLANK, *symbols])}, BLANK))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if all(len(symbol) == 1 for symbol in symbols):
        each_character = pre_tokenizers.Split(Regex("."), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([tokenizer.pre_tokenizer, each_character])
        tokenizer.decoder = decoders.Fuse()
    return describe(TokenizersBackend(tokenizer.to_str().encode()), {})


def require_room(out: Path, count: int, held_out: int) -> None:
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; choose another --out")
    if held_out >= count:
        raise UserError(f"--val-last {held_out:,} leaves nothing of {count:,} rows to train on")


def write_grids(
    out: Path,
    vocabulary: Vocabulary,
    answers: Array,
    puzzles: Array | None,
    held_out: int,
    task: str,
    **more_settings: object,
) -> Manifest:
    """A document is its puzzle, if any, and then its answer. The last rows are for validation."""
    require_room(out, len(answers), held_out)
    rows, length = answers if puzzles is None else np.hstack([puzzles, answers]), answers.shape[1]
    splits = {}
    for name, part in (("train", rows[:-held_out]), ("validation", rows[-held_out:])):
        documents = Documents(
            part.astype(vocabulary.info.dtype).ravel(),
            offsets_of(np.full(len(part), rows.shape[1])),
            np.zeros(len(part), np.int64),
            None if puzzles is None else np.full(len(part), length),
        )
        splits[name] = SplitInfo.of([write_shard(out, f"{name}/000000-00000.arrow", documents)])
    vocabulary.save(out)
    settings = {"task": task, "length": length, **more_settings}
    manifest = Manifest(layout="fixed", tokenizer=vocabulary.info, splits=splits, settings=settings)
    write_json(out / MANIFEST, manifest.model_dump())
    return manifest
