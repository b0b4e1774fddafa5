"""Held-out rows, in blocks that are independent of each other.

The rows are not: a small split is repeated, and neighbouring rows share a document and its topic.
So a block is a stretch of the split that holds whole documents, with every copy of their rows.
"""

import numpy as np

from data_pipeline.shards import offsets_of
from data_pipeline.split_reader import Split
from pretrain.batches import Corpus, Rows
from pretrain.draws import Ints

MOST_BLOCKS = 32
# A packed row at a block's edge may share a document with the next block.
FEWEST_ROWS_A_BLOCK = 4


def validation_rows(corpus: Corpus, most: int) -> tuple[Rows, Ints]:
    """What training's validation scores. A small split is repeated whole, for fresh noise."""
    rows = Rows(corpus, "validation", seed=0)
    available = len(rows) if len(corpus.folders) == 1 else most
    repeats = most // available
    return rows, np.arange(repeats * available if repeats else most)


def blocks_of(rows: Rows, numbers: Ints) -> Ints:
    """The block of each of these validation rows, counted from 0. They hold about as many rows."""
    distinct, copy_of = np.unique(rows.places(numbers), axis=0, return_inverse=True)
    documents = distinct.copy()
    corpus = rows.corpus
    if corpus.layout == "packed":
        window = corpus.length - 2
        for source, split in enumerate(corpus.splits("validation")):
            own = distinct[:, 0] == source
            middles = distinct[own, 1] * window + window // 2
            documents[own, 1] = _documents_at(split, middles)
    _, document_of, sizes = np.unique(documents, axis=0, return_inverse=True, return_counts=True)
    wanted = np.clip(len(distinct) // FEWEST_ROWS_A_BLOCK, 1, MOST_BLOCKS)
    # A document goes to the stretch that holds its middle row. Long ones leave some empty.
    stretches = ((sizes.cumsum() - sizes / 2) * wanted // len(distinct)).astype(np.int64)
    _, block_of = np.unique(stretches, return_inverse=True)
    return block_of[document_of.ravel()][copy_of.ravel()]


def _documents_at(split: Split, positions: Ints) -> Ints:
    """The number of the document that holds each of these tokens of the split's stream."""
    first_tokens = offsets_of([shard.tokens for shard in split.info.shards])
    first_documents = offsets_of([shard.documents for shard in split.info.shards])
    shards = first_tokens.searchsorted(positions, side="right") - 1
    documents = first_documents[shards]
    for number in np.unique(shards).tolist():
        within = positions[shards == number] - first_tokens[number]
        offsets = split.shard(number).offsets
        documents[shards == number] += offsets.searchsorted(within, side="right") - 1
    return documents
