"""Held-out likelihood on fixed rows and fixed noise, the same for every run and every seed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pretrain.batches import Corpus, Rows, in_parts
from pretrain.draws import EVALUATION_STEP, Draws, Floats, Ints
from pretrain.evaluation.blocks import blocks_of, validation_rows
from pretrain.evaluation.lengths import length_nlls
from pretrain.evaluation.nll import score_rows
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Objective
from pretrain.training.validation.count_models import CountModels, Pairs

COUNTED_TOKENS = 2**22
_SEED = 0


class Sums(NamedTuple):
    """The NLL summed over rows [loop counts, blocks], and the filler's part of it."""

    nlls: Floats
    filler_nlls: Floats


class HeldOut:
    """At most `most_rows` validation rows, in blocks whose spread gives the verdict its interval.

    `check(rows, numbers)` is called before rows are read, so that ranks can share the checking.
    `training_lengths` are those of a model that is given each row's length.
    """

    def __init__(
        self,
        corpus: Corpus,
        most_rows: int,
        check: Callable[[Rows, Ints], None] | None = None,
        training_lengths: Sequence[int] = (),
    ) -> None:
        self._corpus = corpus
        self._rows, self._numbers = validation_rows(corpus, most_rows)
        if check is not None:
            check(self._rows, self._numbers)
        self._blocks = blocks_of(self._rows, self._numbers)
        self.block_tokens = np.zeros(self._blocks.max() + 1, np.int64)
        self.block_length_nlls = np.zeros(len(self.block_tokens))
        self.text_tokens = 0
        for numbers in in_parts(self._numbers):
            batch = self._rows.read(numbers)
            blocks = self._blocks[numbers]
            np.add.at(self.block_tokens, blocks, batch.corruptible.sum(1))
            np.add.at(self.block_length_nlls, blocks, length_nlls(batch, training_lengths))
            self.text_tokens += int(batch.text.sum())
        self.tokens = int(self.block_tokens.sum())

    def nll_sums(
        self,
        objective: Objective,
        network: LoopedTransformer,
        loops: Sequence[int],
        micro: int,
        share: slice = slice(None),
    ) -> Sums:
        """Over a share of the rows, and without the cost of their lengths."""
        sums = Sums(*np.zeros((2, len(loops), len(self.block_tokens))))
        denoisers = [Denoiser(network, loops=count) for count in loops]
        for numbers in in_parts(self._numbers, micro)[share]:
            draws = Draws(_SEED, step=EVALUATION_STEP, rows=numbers, batch_size=len(self._numbers))
            scores = score_rows(objective, denoisers, self._rows.read(numbers), draws)
            for index, (nlls, filler_nlls, _) in enumerate(scores):
                np.add.at(sums.nlls[index], self._blocks[numbers], nlls)
                np.add.at(sums.filler_nlls[index], self._blocks[numbers], filler_nlls)
        return sums

    def counted_rows(self) -> tuple[Rows, Ints]:
        """The training rows that the unigram and the bigram model count."""
        train = Rows(self._corpus, "train", _SEED)
        return train, np.arange(min(len(train), COUNTED_TOKENS // self._corpus.length))

    def control_nlls(self) -> dict[str, float]:
        """Their NLLs on these rows. The frame is free, as it nearly is for a network."""
        train, numbers = self.counted_rows()
        training = map(train.read, in_parts(numbers))
        models = CountModels(training, vocab=self._corpus.tokenizer.vocab_size)
        unigram = 0.0
        bigram = 0.0
        for part in in_parts(self._numbers):
            pairs = Pairs.of(self._rows.read(part))
            unigram += models.unigram_nll(pairs)
            bigram += models.bigram_nll(pairs)
        return {"unigram_nll": unigram / self.tokens, "bigram_nll": bigram / self.tokens}
