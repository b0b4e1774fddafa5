"""The controls that a network must beat: models that only count tokens, or pairs of tokens."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Floats, Ints

DISCOUNT = 0.75


class Pairs(NamedTuple):
    """Each scored token of some rows, and the token before it. A row's frame is left out."""

    before: Ints
    tokens: Ints

    @classmethod
    def of(cls, batch: Batch) -> "Pairs":
        before = np.roll(batch.x0, 1, axis=1)
        # An id of its own, for a row that has no BOS.
        before[:, 0] = batch.tokenizer.vocab_size
        scored = batch.corruptible & ~batch.frame
        return cls(before=before[scored], tokens=batch.x0[scored])


class CountModels:
    """Only the pairs that occur are kept, so memory goes with the tokens, and never with V^2."""

    def __init__(self, training: Iterable[Batch], vocab: int) -> None:
        self._vocab = vocab
        codes = np.concatenate([self._codes(Pairs.of(batch)) for batch in training])
        self._pairs, self._counts = np.unique(codes, return_counts=True)
        before, tokens = np.divmod(self._pairs, vocab)
        self._unigram = _plus_one(np.bincount(tokens, weights=self._counts, minlength=vocab))
        # Kneser and Ney's fallback: a token is likely if it follows many different tokens.
        self._fallback = _plus_one(np.bincount(tokens, minlength=vocab))
        self._context_counts = np.bincount(before, weights=self._counts, minlength=vocab + 1)
        self._followers = np.bincount(before, minlength=vocab + 1)

    def unigram_nll(self, pairs: Pairs) -> float:
        return float(-np.log(self._unigram[pairs.tokens]).sum())

    def bigram_nll(self, pairs: Pairs) -> float:
        """p(w | v) = (max(c(v, w) - D, 0) + D followers(v) fallback(w)) / c(v)."""
        fallback = self._fallback[pairs.tokens]
        context_counts = self._context_counts[pairs.before]
        discounted = np.maximum(self._count_of(pairs) - DISCOUNT, 0)
        freed = DISCOUNT * self._followers[pairs.before]
        known = (discounted + freed * fallback) / np.maximum(context_counts, 1)
        return float(-np.log(np.where(context_counts > 0, known, fallback)).sum())

    def _codes(self, pairs: Pairs) -> Ints:
        return pairs.before * self._vocab + pairs.tokens

    def _count_of(self, pairs: Pairs) -> Ints:
        codes = self._codes(pairs)
        places = self._pairs.searchsorted(codes)
        # One more entry, for a code that is above all that were seen.
        is_seen = np.append(self._pairs, -1)[places] == codes
        return np.where(is_seen, np.append(self._counts, 0)[places], 0)


def _plus_one(counts: Floats | Ints) -> Floats:
    return (counts + 1.0) / (counts.sum() + len(counts))
