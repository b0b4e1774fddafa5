"""A run's validation, on fixed rows and fixed noise that are the same for every run and seed.

The NLL has two controls: models that only count tokens, or pairs of tokens. Samples raise the
collapse alarm, since a model can reach a fine perplexity by repeating itself.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pretrain.data.batches import Batch, Corpus, Rows, in_parts
from pretrain.draws import EVALUATION_STEP, Draws, Floats, Ints
from pretrain.evaluation.held_out import document_groups, length_nlls, validation_rows
from pretrain.evaluation.nll import score_rows
from pretrain.formats.checkpoint import Ledger, PastValidation
from pretrain.network.transformer import LoopedTransformer
from pretrain.objectives.distillation import Distillation
from pretrain.objectives.interface import Denoiser, Objective
from pretrain.planning.plan import Plan
from pretrain.planning.schedule import Step
from pretrain.ranks import Ranks
from pretrain.sampling.process import PartialRows, Process
from pretrain.sampling.prompts import is_collapsed, token_entropy
from pretrain.training.shard_checks import ShardChecks

logger = logging.getLogger(__name__)

COUNTED_TOKENS = 2**22
_SEED = 0
_TRAINING_ROWS = 128
_SHRINKING = 2**-0.5
_COLLAPSE_SAMPLES = 16
_COLLAPSE_STEPS = 16
DISCOUNT = 0.75


class NllSums(NamedTuple):
    """The NLL summed over rows [loop counts, blocks], and the filler's part of it."""

    nlls: Floats
    filler_nlls: Floats


class ValidationSet:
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
        split: str = "validation",
    ) -> None:
        self._corpus = corpus
        self._rows, self._numbers = validation_rows(corpus, most_rows, split)
        if check is not None:
            check(self._rows, self._numbers)
        self._blocks = np.zeros_like(self._numbers)
        if split == "validation":
            self._blocks = document_groups(self._rows, self._numbers)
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
        ranks: Ranks,
    ) -> NllSums:
        """Sum the NLLs over all ranks, with the cost of the rows' lengths."""
        # Without activations to keep, more rows fit than in training.
        parts = in_parts(self._numbers, max(micro, 4096 // self._corpus.length))
        own = NllSums(*np.zeros((2, len(loops), len(self.block_tokens))))
        denoisers = [Denoiser(network, loops=count) for count in loops]
        for numbers in parts[ranks.rank :: ranks.world]:
            draws = Draws(_SEED, step=EVALUATION_STEP, rows=numbers, batch_size=len(self._numbers))
            scores = score_rows(objective, denoisers, self._rows.read(numbers), draws)
            for index, (nlls, filler_nlls, _) in enumerate(scores):
                np.add.at(own.nlls[index], self._blocks[numbers], nlls)
                np.add.at(own.filler_nlls[index], self._blocks[numbers], filler_nlls)
        totals, filler_totals = np.reshape(ranks.sum(np.ravel(own).tolist()), np.shape(own))
        return NllSums(totals + self.block_length_nlls, filler_totals)

    def counted_rows(self) -> tuple[Rows, Ints]:
        """Return the training rows that the unigram and the bigram model count."""
        train = Rows(self._corpus, "train", _SEED)
        return train, np.arange(min(len(train), COUNTED_TOKENS // self._corpus.length))

    def control_nlls(self) -> dict[str, float]:
        """Return the count models' NLLs. The frame is free, as it nearly is for a network."""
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


class Validator:
    """A run's validations, which all its ranks make together."""

    def __init__(self, plan: Plan, ranks: Ranks, shard_checks: ShardChecks) -> None:
        corpus = plan.validation_corpus
        self._plan = plan
        self._ranks = ranks
        self._shard_checks = shard_checks
        rows = plan.recipe.validation.rows
        lengths = plan.model_config().row_lengths
        self.validation_set = ValidationSet(corpus, rows, shard_checks.require, lengths)
        # Each corpus of a mixture gets the rows that a run on it alone would.
        parts = corpus.parts() if len(corpus.folders) > 1 else []
        self._by_corpus = {
            str(part.folders[0]): ValidationSet(part, rows, shard_checks.require, lengths)
            for part in parts
        }

    @cached_property
    def _first_repeat_flops(self) -> float | None:
        """The FLOPs of half an epoch, if the run may overfit. A distillation's NLL rises anyway."""
        plan = self._plan
        epochs = max(plan.epochs)
        if epochs <= 1 or isinstance(plan.recipe.objective, Distillation):
            return None
        return (plan.last.flops - plan.inherited_flops) / epochs / 2

    def is_due(self, step: Step) -> bool:
        """Validations come at even fractions of the FLOPs, so the curves of matched runs align.

        The lowest NLL on repeated data may come very early, so such a run also has two validations
        in each doubling of its FLOPs, until the even ones are as close.
        """
        plan = self._plan
        count = plan.recipe.validation.count
        after = step.flops - plan.inherited_flops
        total = plan.last.flops - plan.inherited_flops
        before = after - plan.accountant.charged(step.passes, step.loops)
        if after * count // total > before * count // total:
            return True
        if self._first_repeat_flops is None or not before:
            return False
        mark = total * _SHRINKING ** math.ceil(math.log(after / total, _SHRINKING))
        is_wanted = self._first_repeat_flops <= mark < total / count / (1 / _SHRINKING - 1)
        return is_wanted and before < mark

    @cached_property
    def _training_set(self) -> ValidationSet:
        rows = min(self._plan.recipe.validation.rows, _TRAINING_ROWS)
        lengths = self._plan.model_config().row_lengths
        return ValidationSet(self._plan.data, rows, self._shard_checks.require, lengths, "train")

    @cached_property
    def control_nlls(self) -> dict[str, float]:
        """The count models' NLLs, computed late so that a start need not wait for their shards."""
        self._shard_checks.require(*self.validation_set.counted_rows())
        return self._ranks.on_main(self.validation_set.control_nlls)

    def validate(self, network: LoopedTransformer, ledger: Ledger, micro: int) -> dict[str, Any]:
        """Enter the NLLs in the ledger, and return the figures for the log."""
        loops = self._plan.validation_loops
        validation_set = self.validation_set
        objective = self._plan.recipe.objective
        sums = validation_set.nll_sums(objective, network, loops, micro, self._ranks)
        nlls = (sums.nlls.sum(1) / validation_set.tokens).tolist()
        ledger.val_nll_by_loops = dict(zip(map(str, loops), nlls, strict=True))
        ledger.val_nll_by_corpus = {
            name: self.nll(network, micro, rows=part) for name, part in self._by_corpus.items()
        }
        record = {"val_nll": nlls[-1], "val_nll_by_loops": ledger.val_nll_by_loops}
        parts = self._parts_of_nll(sums)
        ledger.validation = parts | {
            "val_block_nlls": sums.nlls[-1].tolist(),
            "val_block_tokens": validation_set.block_tokens.tolist(),
        }
        by_loops = dict(zip(map(str, loops), sums.nlls.tolist(), strict=True))
        if len(loops) > 1:
            ledger.validation["val_block_nlls_by_loops"] = by_loops
        if self._first_repeat_flops is not None:
            record |= self._follow_overfitting(network, ledger, by_loops, micro)
        logger.info(
            "step %d: validation NLL %.3f (unigram %.3f, bigram %.3f)",
            ledger.step,
            nlls[-1],
            self.control_nlls["unigram_nll"],
            self.control_nlls["bigram_nll"],
        )
        for name, nll in ledger.val_nll_by_corpus.items():
            logger.info("step %d: validation NLL %.3f on %s", ledger.step, nll, name)
        if (answer_nll := parts.get("val_answer_nll")) is not None:
            logger.info("step %d: validation NLL %.3f on the answers", ledger.step, answer_nll)
        if ledger.val_nll_by_corpus:
            record["val_nll_by_corpus"] = ledger.val_nll_by_corpus
        return record | parts | sample_entropies(self._plan, network, self._ranks, ledger.step)

    def _follow_overfitting(
        self,
        network: LoopedTransformer,
        ledger: Ledger,
        block_nlls_by_loops: dict[str, list[float]],
        micro: int,
    ) -> dict[str, Any]:
        now = PastValidation(
            step=ledger.step,
            epochs=self._plan.epochs_after(ledger.step),
            val_nll=ledger.val_nll_by_loops[str(self._plan.recipe.loop.max)],
            train_nll=self.nll(network, micro, rows=self._training_set),
            block_nlls_by_loops=block_nlls_by_loops,
        )
        if np.isfinite([now.train_nll, *ledger.val_nll_by_loops.values()]).all():
            # A checkpoint that is being written shares the old list.
            ledger.past_validations = [*ledger.past_validations, now]
        return {"train_nll": now.train_nll, "overfit": ledger.has_overfit}

    def nll(
        self, network: LoopedTransformer, micro: int, rows: ValidationSet | None = None
    ) -> float:
        """Return the NLL at S_max, without entering it in the ledger."""
        rows = rows or self.validation_set
        recipe = self._plan.recipe
        sums = rows.nll_sums(recipe.objective, network, [recipe.loop.max], micro, self._ranks)
        return float(sums.nlls.sum() / rows.tokens)

    def _parts_of_nll(self, sums: NllSums) -> dict[str, Any]:
        """Split the NLL at S_max, in the layouts where a row's NLL is more than its text's."""
        validation_set = self.validation_set
        total = float(sums.nlls[-1].sum())
        if self._plan.is_given_lengths:
            lengths = float(validation_set.block_length_nlls.sum())
            return {
                "val_nll_given_length": (total - lengths) / validation_set.tokens,
                "val_length_nll": lengths / validation_set.tokens,
            }
        if self._plan.validation_corpus.row_layout.has_answers:
            filler = float(sums.filler_nlls[-1].sum())
            return {"val_answer_nll": (total - filler) / validation_set.text_tokens}
        return {}


def sample_entropies(
    plan: Plan, network: LoopedTransformer, ranks: Ranks, step: int
) -> dict[str, float]:
    """Regenerate some validation rows, and compare their entropy with the real rows'.

    By default this is for the methods that learn from a network's output, which can collapse.
    """
    recipe = plan.recipe
    objective = recipe.objective
    count = recipe.validation.samples
    if count is None:
        count = _COLLAPSE_SAMPLES if objective.uses_target else 0
    if not count:
        return {}
    rows = Rows(plan.data, "validation", seed=0)
    noise = objective.noise_kind
    settings = noise.sampling(
        recipe.model.length, trained_loops=recipe.loop.max, steps=_COLLAPSE_STEPS
    )
    own = np.arange(ranks.rank, count, ranks.world)
    sampled_sum = 0.0
    real_sum = 0.0
    for numbers in in_parts(own, _COLLAPSE_SAMPLES):
        batch = objective.in_blocks(rows.read(numbers))
        blanked = PartialRows(
            batch.x0, free=batch.corruptible & ~batch.frame, attended=batch.attended
        )
        draws = Draws(seed=0, step=0, rows=numbers, batch_size=count)
        process = Process(network, blanked, draws, settings)
        noise.fill(process)
        for sampled, real, free in zip(process.x, batch.x0, blanked.free, strict=True):
            sampled_sum += token_entropy(sampled[free])
            real_sum += token_entropy(real[free])
    sampled_mean, real_mean = np.divide(ranks.sum([sampled_sum, real_sum]), count).tolist()
    logger.info("step %d: sample entropy %.2f (data %.2f)", step, sampled_mean, real_mean)
    if is_collapsed(sampled_mean, real_mean):
        logger.warning(
            "COLLAPSE at step %d: the samples' entropy is %.2f and the data's %.2f. The model is "
            "repeating itself, and its generative perplexity will look better than it is. For "
            "CDLM, use objective.anchor=cross_entropy with an objective.kappa above 0, as the "
            "recipe mcdlm does",
            step,
            sampled_mean,
            real_mean,
        )
    return {"sample_entropy": sampled_mean, "data_entropy": real_mean}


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
    """A unigram and a bigram model. They keep only the pairs that occur, and so never V^2."""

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
        """Score by p(w | v) = (max(c(v, w) - D, 0) + D followers(v) fallback(w)) / c(v)."""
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
