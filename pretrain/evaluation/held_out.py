"""Which held-out rows are scored, which of them are independent, and what their lengths cost."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.shards import offsets_of
from data_pipeline.split_reader import Split
from pretrain.data.batches import Batch, Corpus, Rows
from pretrain.draws import Floats, Ints

MOST_GROUPS = 32
# A packed row at a group's edge may share a document with the next group.
FEWEST_ROWS_A_GROUP = 4


def validation_rows(corpus: Corpus, most: int, split: str = "validation") -> tuple[Rows, Ints]:
    """Return the rows that validation scores. A small split is repeated whole, for fresh noise."""
    rows = Rows(corpus, split, seed=0)
    available = len(rows) if len(corpus.folders) == 1 else most
    repeats = most // available
    return rows, np.arange(repeats * available if repeats else most)


def document_groups(rows: Rows, numbers: Ints) -> Ints:
    """Number the independent group of each of these validation rows. Stored keys say "block".

    Rows are not independent: a small split is repeated, and neighbours share a document. So a group
    is a stretch of the split that holds whole documents, with every copy of their rows.
    """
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
    count = np.clip(len(distinct) // FEWEST_ROWS_A_GROUP, 1, MOST_GROUPS)
    # A document goes to the stretch that holds its middle row. Long ones leave some empty.
    stretches = ((sizes.cumsum() - sizes / 2) * count // len(distinct)).astype(np.int64)
    _, group_of = np.unique(stretches, return_inverse=True)
    return group_of[document_of.ravel()][copy_of.ravel()]


def _documents_at(split: Split, positions: Ints) -> Ints:
    """Return the number of the document that holds each of these tokens of the split's stream."""
    first_tokens = offsets_of([shard.tokens for shard in split.info.shards])
    first_documents = offsets_of([shard.documents for shard in split.info.shards])
    shards = first_tokens.searchsorted(positions, side="right") - 1
    documents = first_documents[shards]
    for number in np.unique(shards).tolist():
        within = positions[shards == number] - first_tokens[number]
        offsets = split.shard(number).offsets
        documents[shards == number] += offsets.searchsorted(within, side="right") - 1
    return documents


def length_nlls(batch: Batch, training_lengths: Sequence[int]) -> Floats:
    """Return -log p(length) of each row, or 0 for a model that is not given lengths.

    p(row) = p(length) p(row | length), and a diffusion model's bound covers only the second factor.
    The first comes from the lengths of training rows, from which its sampler draws too. Witten and
    Bell's smoothing spreads one count for each distinct length over all lengths.
    """
    if not training_lengths:
        return np.zeros(len(batch.x0))
    counts = np.bincount(training_lengths, minlength=batch.length + 1)
    distinct = np.count_nonzero(counts)
    shares = (counts + distinct / batch.length) / (len(training_lengths) + distinct)
    lengths = (batch.corruptible | batch.frame).sum(1)
    return -np.log(shares[lengths])
