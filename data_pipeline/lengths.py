"""The lengths of a split's documents, for the layouts that give each document a row."""

from collections.abc import Callable, Iterator

import numpy as np

from data_pipeline.shards import Array, Documents, read_shard
from data_pipeline.split_reader import Selection, Split

# Of each folder, evenly spread. Reading a shard includes checking it.
SAMPLED_SHARDS = 4
_MOST_TEXT = 0.99


def prompt_lengths(split: Split) -> Array:
    return _of_all_documents(split, _prompt_lengths)


def whole_lengths(split: Split) -> Array:
    """Return the positions that each document needs in a row."""
    return _of_all_documents(split, _whole_lengths)


def _of_all_documents(split: Split, measure: Callable[[Documents], Array]) -> Array:
    """Read only what `measure` does. A shard is still checked before any of its rows is read."""
    shards = (read_shard(split.folder / shard.file) for shard in split.info.shards)
    lengths = np.concatenate([np.empty(0, np.int32), *map(measure, shards)])
    return np.delete(lengths, split.left_out) if isinstance(split, Selection) else lengths


def _prompt_lengths(shard: Documents) -> Array:
    return np.zeros_like(shard.lengths) if shard.prompt_lengths is None else shard.prompt_lengths


def _whole_lengths(shard: Documents) -> Array:
    """A chat ends with its last answer."""
    if shard.is_answer is None:
        return shard.lengths
    return np.maximum.reduceat((1 + _places(shard)) * shard.is_answer, shard.offsets[:-1])


def _sampled_shards(split: Split) -> Iterator[Documents]:
    count = len(split.info.shards)
    numbers = np.linspace(0, count - 1, min(count, SAMPLED_SHARDS)).round().astype(int)
    return map(split.shard, numbers.tolist())


def sampled_lengths(split: Split) -> tuple[Array, Array]:
    """Return the lengths of the documents of a few shards, and of their prompts."""
    shards = list(_sampled_shards(split))
    lengths = np.concatenate([_whole_lengths(shard) for shard in shards])
    prompts = np.concatenate([_prompt_lengths(shard) for shard in shards])
    return lengths.astype(np.int64), prompts.astype(np.int64)


def lost_share(split: Split, room: int) -> float:
    """Estimate the share of the tokens to predict that lie past a document's first `room`."""
    lost = 0
    total = 0
    for shard in _sampled_shards(split):
        if shard.is_answer is None:
            prompts = _prompt_lengths(shard)
            lost += int(np.maximum(shard.lengths - np.maximum(prompts, room), 0).sum())
            total += int((shard.lengths - prompts).sum())
        else:
            lost += int(shard.is_answer[_places(shard) >= room].sum())
            total += int(shard.is_answer.sum())
    return lost / total


def _places(shard: Documents) -> Array:
    """Return each token's place in its document."""
    return np.arange(len(shard.ids), dtype=np.int32) - shard.offsets[:-1].repeat(shard.lengths)


def length_that_would_do(split: Split, frame: int) -> str:
    """Advise a row length. Documents weigh by their text, so a few novels among notes count."""
    lengths, prompts = sampled_lengths(split)
    enough = np.quantile(lengths, _MOST_TEXT, weights=lengths - prompts, method="inverted_cdf")
    length = int(enough) + frame
    return f"--set model.length={length} holds {_MOST_TEXT:.0%} of the text in whole documents"
