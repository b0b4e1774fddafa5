"""Held-out likelihood on fixed rows and fixed noise, the same for every run and every seed."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pretrain.batches import Corpus, Rows
from pretrain.draws import EVALUATION_STEP, Draws, Floats, Ints
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.interface import Denoiser, Objective, to_device
from pretrain.training.count_models import CountModels, Pairs

COUNTED_TOKENS = 2**22
# The rows are dealt into this many blocks, whose spread gives a difference of two runs its error.
BLOCKS = 32
_SEED = 0


class HeldOut:
    """At most `most_rows` validation rows. A small split is repeated whole, with fresh noise.

    `check(rows, numbers)` is called before rows are read, so that ranks can share the checking.
    """

    def __init__(
        self, corpus: Corpus, most_rows: int, check: Callable[[Rows, Ints], None] | None = None
    ) -> None:
        self._rows = Rows(corpus, "validation", _SEED)
        available = len(self._rows) if len(corpus.folders) == 1 else most_rows
        repeats = most_rows // available
        self.count = repeats * available if repeats else most_rows
        if check is not None:
            check(self._rows, np.arange(self.count))
        self.tokens = sum(self._rows.corruptible_count(part) for part in _parts(self.count, 256))
        self._corpus = corpus

    @torch.no_grad()
    def nll_sums(
        self,
        objective: Objective,
        network: LoopedTransformer,
        loops: Sequence[int],
        micro: int,
        share: slice = slice(None),
    ) -> Floats:
        """The NLL summed over a share of the rows, for each loop count and block."""
        device = network.embedding.weight.device
        sums = torch.zeros(len(loops), BLOCKS, dtype=torch.float64, device=device)
        for numbers in _parts(self.count, micro)[share]:
            draws = Draws(_SEED, step=EVALUATION_STEP, rows=numbers, batch_size=self.count)
            batch = self._rows.read(numbers)
            example = to_device(objective.likelihood_example(batch, draws), device)
            blocks = F.one_hot(torch.from_numpy(numbers % BLOCKS), BLOCKS).to(sums)
            for index, count in enumerate(loops):
                loss = example.loss(Denoiser(network, loops=count), target=None)
                sums[index] += loss.by_row.double() @ blocks
        return sums.cpu().numpy()

    def counted_rows(self) -> tuple[Rows, Ints]:
        """The training rows that the unigram and the bigram model count."""
        train = Rows(self._corpus, "train", _SEED)
        return train, np.arange(min(len(train), COUNTED_TOKENS // self._corpus.length))

    def control_nlls(self) -> dict[str, float]:
        """Their NLLs on these rows. The frame is free, as it nearly is for a network."""
        train, numbers = self.counted_rows()
        training = map(train.read, _parts(len(numbers), 256))
        models = CountModels(training, vocab=self._corpus.tokenizer.vocab_size)
        unigram = 0.0
        bigram = 0.0
        for part in _parts(self.count, 256):
            pairs = Pairs.of(self._rows.read(part))
            unigram += models.unigram_nll(pairs)
            bigram += models.bigram_nll(pairs)
        return {"unigram_nll": unigram / self.tokens, "bigram_nll": bigram / self.tokens}


def _parts(count: int, size: int) -> list[Ints]:
    return [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
