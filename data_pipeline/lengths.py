"""The lengths of a split's documents, for the layouts that give each document a row."""

from collections.abc import Iterator

import numpy as np

from data_pipeline.selection import Selection
from data_pipeline.shards import Array, Documents, read_shard
from data_pipeline.split_reader import Split

# Of each folder, evenly spread. Reading a shard includes checking it.
SAMPLED_SHARDS = 4
_MOST_TEXT = 0.99


def prompt_lengths(split: Split) -> Array:
    """Reads that column alone. A shard is still checked before any of its rows is read."""
    columns = [read_shard(split.folder / shard.file).prompt_lengths for shard in split.info.shards]
    lengths = np.concatenate([np.empty(0, np.int64), *(own for own in columns if own is not None)])
    return np.delete(lengths, split.left_out) if isinstance(split, Selection) else lengths


def _sampled_shards(split: Split) -> Iterator[Documents]:
    count = len(split.info.shards)
    numbers = np.linspace(0, count - 1, min(count, SAMPLED_SHARDS)).round().astype(int)
    return map(split.shard, numbers.tolist())


def sampled_lengths(split: Split) -> tuple[Array, Array]:
    """Of the documents of a few shards, and of their prompts. A chat ends with its last answer."""
    lengths = []
    prompts = []
    for shard in _sampled_shards(split):
        if shard.is_answer is None:
            lengths.append(shard.lengths)
        else:
            ends = (1 + _places(shard)) * shard.is_answer
            lengths.append(np.maximum.reduceat(ends, shard.offsets[:-1]))
        own = shard.prompt_lengths
        prompts.append(np.zeros_like(shard.lengths) if own is None else own)
    return np.concatenate(lengths).astype(np.int64), np.concatenate(prompts).astype(np.int64)


def lost_share(split: Split, room: int) -> float:
    """Of the tokens to predict in a few shards, those past the first `room` of their document."""
    lost = 0
    total = 0
    for shard in _sampled_shards(split):
        if shard.is_answer is None:
            prompts = 0 if shard.prompt_lengths is None else shard.prompt_lengths
            lost += int(np.maximum(shard.lengths - np.maximum(prompts, room), 0).sum())
            total += int((shard.lengths - prompts).sum())
        else:
            lost += int(shard.is_answer[_places(shard) >= room].sum())
            total += int(shard.is_answer.sum())
    return lost / total


def _places(shard: Documents) -> Array:
    """Each token's, in its document."""
    return np.arange(len(shard.ids), dtype=np.int32) - shard.offsets[:-1].repeat(shard.lengths)


def length_that_would_do(split: Split, frame: int) -> str:
    """As advice. Long documents weigh by their text, so that a few novels among notes count."""
    lengths, prompts = sampled_lengths(split)
    enough = np.quantile(lengths, _MOST_TEXT, weights=lengths - prompts, method="inverted_cdf")
    length = int(enough) + frame
    return f"--set model.length={length} holds {_MOST_TEXT:.0%} of the text in whole documents"
