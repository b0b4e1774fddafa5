"""One validation of a run, on all its ranks together."""

import logging
from functools import cached_property
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from pretrain.draws import Floats
from pretrain.formats.checkpoint import Ledger
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.plan import Plan, Step
from pretrain.training.collapse import sample_entropies
from pretrain.training.ranks import Ranks
from pretrain.training.shard_checks import ShardChecks
from pretrain.training.validation import BLOCKS, HeldOut

logger = logging.getLogger(__name__)


class Validator:
    def __init__(self, plan: Plan, ranks: Ranks, shard_checks: ShardChecks) -> None:
        assert plan.corpus is not None
        self._plan = plan
        self._ranks = ranks
        self._shard_checks = shard_checks
        rows = plan.recipe.validation.rows
        self.held_out = HeldOut(plan.corpus, rows, shard_checks.require)
        # Each corpus of a mixture gets the rows that a run on it alone would.
        parts = plan.corpus.parts() if len(plan.corpus.folders) > 1 else []
        self._by_corpus = {
            str(part.folders[0]): HeldOut(part, rows, shard_checks.require) for part in parts
        }
        if not all(each.tokens for each in (self.held_out, *self._by_corpus.values())):
            raise UserError("every validation prompt fills its row; raise model.length")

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
        by_block = self._shares_of_nll(self.held_out, network, loops, micro)
        nlls = by_block.sum(1).tolist()
        ledger.val_nll_by_loops = dict(zip(map(str, loops), nlls, strict=True))
        filled = by_block[-1, : self.held_out.count]
        ledger.val_nll_by_block = (filled * len(filled)).tolist()
        ledger.val_nll_by_corpus = {
            name: float(self._shares_of_nll(held_out, network, loops[-1:], micro).sum())
            for name, held_out in self._by_corpus.items()
        }
        logger.info(
            "step %d: validation NLL %.3f (unigram %.3f, bigram %.3f)",
            ledger.step,
            nlls[-1],
            self.control_nlls["unigram_nll"],
            self.control_nlls["bigram_nll"],
        )
        for name, nll in ledger.val_nll_by_corpus.items():
            logger.info("step %d: validation NLL %.3f on %s", ledger.step, nll, name)
        record = {"val_nll": nlls[-1], "val_nll_by_loops": ledger.val_nll_by_loops}
        if ledger.val_nll_by_corpus:
            record["val_nll_by_corpus"] = ledger.val_nll_by_corpus
        return record | sample_entropies(self._plan, network, self._ranks, ledger.step)

    def _shares_of_nll(
        self, held_out: HeldOut, network: LoopedTransformer, loops: list[int], micro: int
    ) -> Floats:
        """[loop counts, blocks]. The blocks add up to the NLL."""
        recipe = self._plan.recipe
        ranks = self._ranks
        sums = held_out.nll_sums(
            recipe.objective,
            network,
            loops,
            # Without activations to keep, more rows fit than in training.
            micro=max(micro, 4096 // recipe.model.length),
            share=slice(ranks.rank, None, ranks.world),
        )
        return np.reshape(ranks.sum(sums.ravel().tolist()), (-1, BLOCKS)) / held_out.tokens
