"""One validation of a run, on all its ranks together."""

import logging
from functools import cached_property
from typing import Any

import numpy as np

from pretrain.formats.checkpoint import Ledger
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.course import Step
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks
from pretrain.training.shard_checks import ShardChecks
from pretrain.training.validation.collapse import sample_entropies
from pretrain.training.validation.held_out import HeldOut, Sums

logger = logging.getLogger(__name__)


class Validator:
    def __init__(self, plan: Plan, ranks: Ranks, shard_checks: ShardChecks) -> None:
        corpus = plan.validation_corpus
        self._plan = plan
        self._ranks = ranks
        self._shard_checks = shard_checks
        rows = plan.recipe.validation.rows
        lengths = plan.model_config().row_lengths
        self.held_out = HeldOut(corpus, rows, shard_checks.require, lengths)
        # Each corpus of a mixture gets the rows that a run on it alone would.
        parts = corpus.parts() if len(corpus.folders) > 1 else []
        self._by_corpus = {
            str(part.folders[0]): HeldOut(part, rows, shard_checks.require, lengths)
            for part in parts
        }

    def is_due(self, step: Step) -> bool:
        """At even fractions of the FLOPs, so that the curves of matched runs line up."""
        plan = self._plan
        count = plan.recipe.validation.count
        after = step.flops - plan.inherited_flops
        total = plan.last.flops - plan.inherited_flops
        before = after - plan.accountant.charged(step.passes, step.loops)
        return after * count // total > before * count // total

    @cached_property
    def control_nlls(self) -> dict[str, float]:
        """Not needed at the start, which would otherwise wait for thousands of shards."""
        self._shard_checks.require(*self.held_out.counted_rows())
        return self._ranks.on_main(self.held_out.control_nlls)

    def validate(self, network: LoopedTransformer, ledger: Ledger, micro: int) -> dict[str, Any]:
        """Enters the NLLs in the ledger, and returns the figures for the log."""
        loops = self._plan.validation_loops
        held_out = self.held_out
        sums = self._sums(held_out, network, loops, micro)
        nlls = (sums.nlls.sum(1) / held_out.tokens).tolist()
        ledger.val_nll_by_loops = dict(zip(map(str, loops), nlls, strict=True))
        ledger.val_nll_by_corpus = {
            name: float(self._sums(part, network, loops[-1:], micro).nlls.sum() / part.tokens)
            for name, part in self._by_corpus.items()
        }
        record = {"val_nll": nlls[-1], "val_nll_by_loops": ledger.val_nll_by_loops}
        parts = self._parts_of_nll(sums)
        ledger.validation = parts | {
            "val_block_nlls": sums.nlls[-1].tolist(),
            "val_block_tokens": held_out.block_tokens.tolist(),
        }
        if len(loops) > 1:
            by_loops = dict(zip(map(str, loops), sums.nlls.tolist(), strict=True))
            ledger.validation["val_block_nlls_by_loops"] = by_loops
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

    def nll(self, network: LoopedTransformer, micro: int) -> float:
        """At S_max, without entering it anywhere."""
        sums = self._sums(self.held_out, network, self._plan.validation_loops[-1:], micro)
        return float(sums.nlls.sum() / self.held_out.tokens)

    def _parts_of_nll(self, sums: Sums) -> dict[str, Any]:
        """At S_max, for the layouts in which a row's NLL is more than its text's."""
        held_out = self.held_out
        total = float(sums.nlls[-1].sum())
        if self._plan.is_given_lengths:
            lengths = float(held_out.block_length_nlls.sum())
            return {
                "val_nll_given_length": (total - lengths) / held_out.tokens,
                "val_length_nll": lengths / held_out.tokens,
            }
        if self._plan.validation_corpus.row_layout.has_answers:
            filler = float(sums.filler_nlls[-1].sum())
            return {"val_answer_nll": (total - filler) / held_out.text_tokens}
        return {}

    def _sums(
        self, held_out: HeldOut, network: LoopedTransformer, loops: list[int], micro: int
    ) -> Sums:
        """Over all ranks, and with the cost of the rows' lengths."""
        recipe = self._plan.recipe
        ranks = self._ranks
        own = held_out.nll_sums(
            recipe.objective,
            network,
            loops,
            # Without activations to keep, more rows fit than in training.
            micro=max(micro, 4096 // recipe.model.length),
            share=slice(ranks.rank, None, ranks.world),
        )
        nlls, filler_nlls = np.reshape(ranks.sum(np.ravel(own).tolist()), np.shape(own))
        return Sums(nlls + held_out.block_length_nlls, filler_nlls)
