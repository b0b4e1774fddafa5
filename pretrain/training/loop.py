"""The one training loop, for every method."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from data_pipeline.console import progress
from data_pipeline.shards import DamagedDataError
from data_pipeline.stored import write_bytes
from pretrain.formats.checkpoint import Checkpoint, Index, Ledger, LossTrend, Window
from pretrain.formats.model_folder import (
    Best,
    ModelConfig,
    describe_model,
    save_model,
    save_tensors,
)
from pretrain.formats.record import write_record
from pretrain.formats.results import overfit_warning
from pretrain.formats.run_folder import RunFolder, step_name
from pretrain.planning.plan import Plan
from pretrain.planning.repetition import too_much_repetition
from pretrain.planning.schedule import Step
from pretrain.planning.training_data import RowUse, row_use
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import DeepSpeedFile
from pretrain.recipe.stored import to_toml
from pretrain.training import divergence
from pretrain.training.autotune import Tuning, tune
from pretrain.training.launching.stopping import StopRequest
from pretrain.training.saving.best import is_scored_as_before, take_over_best
from pretrain.training.saving.metrics import Metrics, Pace, write_summary
from pretrain.training.saving.resumption import (
    initial_state,
    newest_sound_checkpoint,
    parents_checkpoint,
    saved_state,
)
from pretrain.training.saving.saver import Saver, SaveSchedule
from pretrain.training.shard_checks import ShardChecks
from pretrain.training.step.engine import Update
from pretrain.training.step.feed import Feed, Work
from pretrain.training.step.learner import Learner, Stored
from pretrain.training.step.optimizer import remembered, spike_limit
from pretrain.training.validation import Validator

logger = logging.getLogger(__name__)

# A line of metrics has the mean and the maximum of these, since the line before.
_WINDOWED = ("loss", "grad_norm")


class Trainer:
    """A run from its start, from its parent's checkpoint, or from its newest sound checkpoint.

    The caller closes `resources`, also after a failed start, since a sweep goes on to its next run.
    """

    def __init__(
        self,
        plan: Plan,
        deepspeed: DeepSpeedFile,
        folder: RunFolder,
        ranks: Ranks,
        stop: StopRequest,
        resources: ExitStack,
    ) -> None:
        self.plan = plan
        self.recipe = plan.recipe
        self.folder = folder
        self.ranks = ranks
        self.stop = stop
        ranks.on_main(plan.data.require_sound_tokenizer)
        self.rows = plan.training_rows()
        self.shard_checks = resources.enter_context(closing(ShardChecks(ranks)))
        self._damage: DamagedDataError | None = None
        self._damage_here: DamagedDataError | None = None
        use = ranks.on_main(self._row_use)
        self.validator = Validator(plan, ranks, self.shard_checks)
        self._milestones = plan.first_steps_past(self.recipe.checkpoint.milestones)
        self._branch_points = plan.first_steps_past(self.recipe.checkpoint.branch_points)

        has_modules = bool(plan.network.modules)
        own = newest_sound_checkpoint(folder.checkpoints, ranks, has_modules=has_modules)
        checkpoint = own
        parent = None
        if own is None and plan.parent is not None:
            checkpoint = parents_checkpoint(plan.parent, ranks)
            # Another objective or loop count gives another loss.
            checkpoint.ledger.loss_trend = LossTrend()
            if plan.parent.changed_keys or self.recipe.objective.changes_at:
                checkpoint.ledger.recent_norms = []
            parent = RunFolder.holding(checkpoint.folder) or RunFolder(checkpoint.folder)
        self.ledger = checkpoint.ledger if checkpoint else Ledger(flops=plan.inherited_flops)
        self._start_learner(self._tune(deepspeed, checkpoint), checkpoint, resources)
        if own:
            logger.info("resuming from %s", own.folder)
        earlier = ranks.on_main(folder.readable_summary)
        self.facts: dict[str, Any] = {
            "unigram_nll": earlier.get("unigram_nll"),
            "bigram_nll": earlier.get("bigram_nll"),
            "validation_tokens": self.validator.validation_set.tokens,
            **use.facts,
            "ranks": ranks.world,
            "zero_stage": self.choices.zero_stage,
            "micro_batch": self.split.micro,
            "accumulation": self.split.accumulation,
            "attention": self.learner.setup.attention,
            "precision": self.learner.precision,
        }
        self.record = ranks.on_main(lambda: plan.record)
        # The run's own files come last, so that a refused start leaves the folder free.
        ranks.on_main(lambda: write_bytes(folder.recipe_file, to_toml(self.recipe).encode()))
        ranks.on_main(lambda: write_record(folder, self.record, is_resumed=own is not None))
        alike = parent if checkpoint and is_scored_as_before(plan, checkpoint) else None
        self._best = ranks.on_main(lambda: take_over_best(folder, plan, alike))
        if parent is not None and not (alike and self._best):
            self.ledger.past_validations = []
        self._summarize("running", self.ledger)
        self.metrics = None
        if ranks.main:
            self.metrics = Metrics(folder, self.recipe, self.ledger.step, parent=parent)
            resources.callback(self.metrics.close)
        self.pace = Pace(plan, self.ledger, ranks, self.learner.precision)
        saver = Saver(
            folder.checkpoints,
            self.learner.partition,
            keep=self.recipe.checkpoint.keep,
            complete=self._complete_checkpoint,
        )
        self.saves = SaveSchedule(
            resources.enter_context(closing(saver)),
            self.recipe.checkpoint,
            index=self._index,
            state=self.learner.state,
            on_saved=lambda ledger: self._summarize("running", ledger),
        )

    def _row_use(self) -> RowUse:
        use = row_use(self.plan.data)
        if use.cut or use.padding:
            logger.info("%s", use.summary)
        use.warn()
        return use

    def _tune(self, deepspeed: DeepSpeedFile, checkpoint: Checkpoint | None) -> Tuning:
        # The memory trials and the rehearsal read the first step's rows.
        self.shard_checks.require(self.rows, np.arange(self.recipe.batch.size))
        earlier = checkpoint.index.choices if checkpoint else None
        parent = self.plan.parent
        needs_more = parent and (parent.changed_keys or self.recipe.plain_until is not None)
        if parent and needs_more and self.ledger.step == parent.step:
            # More loops or another objective need more memory than the parent's layout leaves.
            earlier = None
        return tune(self.plan, deepspeed, self.rows, self.ranks, earlier)

    def _start_learner(
        self, tuning: Tuning, checkpoint: Checkpoint | None, resources: ExitStack
    ) -> None:
        recipe = self.recipe
        self.split = tuning.layout.split
        self.choices = tuning.choices
        by_loops = self.choices.micro_batch_by_loops
        self.feed = Feed(recipe, self.rows, self.split, self.ranks.rank, by_loops)

        stored: Stored | None = None
        if checkpoint:
            stored = saved_state(checkpoint, self.plan.network)
        elif self.plan.teacher or recipe.init_from:
            stored = initial_state(recipe.init_from or self.folder.teacher.path, self.plan.network)
        self.learner = Learner(
            self.plan,
            tuning.layout.deepspeed,
            self.split,
            self.ranks,
            stored=stored,
            attention=self.choices.attention,
        )
        resources.callback(self.learner.close)
        if recipe.loop.deepest > 1:
            for loops in reversed(self.feed.fullest_loops):
                self.learner.rehearse(self.feed.rehearsal(loops), loops)
        if stored:
            self.learner.restore(stored, self.ledger.updates)

    def run(self) -> bool:
        """Train until the budget is spent (True) or a stop is requested (False)."""
        plan = self.plan
        ledger = self.ledger
        self._announce()
        stopping, _ = self._agree()
        works = self.feed.ahead(() if stopping else self._steps_with_sound_data())
        work = self._next_work(works)
        stopping = stopping or self._agree()[0]
        with progress("step", plan.last.number, ledger.step) as show:
            while work is not None and not stopping:
                step = work.step
                record = self._learn(work)
                if self.validator.is_due(step):
                    record |= self._validate()
                if self._log_is_due(step, record):
                    self._log(record)
                show(step.number, self.pace.note(record))
                self._give_up_if_diverged()
                self._keep_for_good(step)
                work = self._next_work(works)
                stopping, overdue = self._agree()
                self.saves.after_step(step.number, overdue=overdue)
        self.saves.save_now()
        if self._damage is not None:
            raise self._damage
        if ledger.step < plan.last.number:
            reason = self.stop.reason or "a signal"
            self.facts["stopped_by"] = reason
            self._summarize("stopped", ledger)
            logger.info(
                "stopped by %s after step %d; the same command resumes", reason, ledger.step
            )
            return False
        self.facts |= self.validator.control_nlls
        self._save_final_model()
        self._summarize("finished", ledger)
        return True

    def _steps_with_sound_data(self) -> Iterator[Step]:
        """The steps end before a damaged shard, so that the work up to there can still be saved."""
        steps = self.plan.steps(after=self.ledger.step)
        try:
            for step in self.shard_checks.ahead(self.rows, steps, self.recipe.batch.size):
                if self.validator.is_due(step):
                    self.shard_checks.require(*self.validator.validation_set.counted_rows())
                    self.shard_checks.require_in_place()
                yield step
        except DamagedDataError as error:
            self._damage = error

    def _learn(self, work: Work) -> dict[str, Any]:
        """Take the step and charge for it, whether or not its update is applied."""
        clock = time.perf_counter()
        step = work.step
        ledger = self.ledger
        lr = self.plan.learning_rate(step.moment.progress)
        limit = math.inf
        if self.recipe.optimizer.skip_spikes:
            limit = spike_limit(ledger.recent_norms, step.loops)
        update = self.learner.learn(
            work.examples, step, tokens=work.tokens, lr=lr, norm_limit=limit
        )
        loss_sum, all_projections = self.ranks.sum([update.loss_sum, work.projections])
        ledger.step = step.number
        ledger.flops = step.flops
        ledger.updates = self.learner.updates
        ledger.executed_flops += self.plan.accountant.executed(
            step.passes, step.loops, projections=int(all_projections)
        )
        record: dict[str, Any] = {
            "step": step.number,
            "loss": loss_sum / work.tokens,
            "lr": lr,
            "loops": step.loops,
            "tokens": self.plan.tokens(step.number),
            "flops": step.flops,
            "executed_flops": ledger.executed_flops,
            "grad_norm": update.grad_norm,
        }
        ledger.seconds += time.perf_counter() - clock
        self.pace.after_step(ledger)
        ledger.windows = {
            name: ledger.windows.get(name, Window()).after(record[name]) for name in _WINDOWED
        }
        self._follow_health(update, step, loss=record["loss"], limit=limit)
        change = self.recipe.objective.changes_at
        if change is not None and step.moment.progress < change <= step.progress_after:
            # The next loss has another term, and its rise is neither a spike nor a divergence.
            ledger.loss_trend = LossTrend()
            ledger.recent_norms = []
        if not update.applied:
            record["skipped"] = True
        return record

    def _follow_health(self, update: Update, step: Step, *, loss: float, limit: float) -> None:
        """Note in the ledger what tells a later spike, or a divergence."""
        ledger = self.ledger
        norm = update.grad_norm
        ledger.spikes += update.is_spike
        ledger.spikes_in_a_row = ledger.spikes_in_a_row + 1 if update.is_spike else 0
        if not (update.applied or update.is_spike):
            ledger.skipped_in_a_row += 1
            logger.warning("step %d is skipped: its loss or gradient is not finite", step.number)
            return
        ledger.skipped_in_a_row = 0
        ledger.loss_trend = divergence.followed(ledger.loss_trend, loss, self.plan)
        if self.recipe.optimizer.skip_spikes:
            ledger.recent_norms = remembered(
                ledger.recent_norms, step.loops, norm, limit, spikes_in_a_row=ledger.spikes_in_a_row
            )
        if update.is_spike:
            cause = f"its gradient norm of {norm:.3g} is over the limit of {limit:.3g}"
            logger.info("step %d is skipped: %s", step.number, cause)

    def _give_up_if_diverged(self) -> None:
        ledger = self.ledger
        trend = ledger.loss_trend
        if ledger.skipped_in_a_row >= self.recipe.engine.max_skipped_steps:
            self._give_up(
                f"{ledger.skipped_in_a_row} steps in a row, up to step {ledger.step}, had a loss "
                "or gradient that is not finite"
            )
        if not divergence.has_stayed_far_above(trend, self.plan):
            return
        # The average of the weights would hide a recent divergence.
        nll = self.validator.nll(self.learner.network_of("weights"), micro=self.split.micro)
        symptom = (
            f"its loss was down to {trend.lowest:.3g}, and has stayed far above that, at about "
            f"{trend.average:.3g} by step {ledger.step}; its held-out NLL is {nll:.3g}"
        )
        unigram_nll = self.validator.control_nlls["unigram_nll"]
        if divergence.is_confirmed(trend, nll=nll, unigram_nll=unigram_nll):
            self._give_up(symptom)
        logger.info("the run goes on, since it is no worse on held-out rows: %s", symptom)
        ledger.loss_trend = divergence.after_false_alarm(trend)

    def _give_up(self, symptom: str) -> NoReturn:
        self.saves.wait()
        raise divergence.diverged(symptom, self.plan, self.folder)

    def _next_work(self, works: Iterator[Work]) -> Work | None:
        """A shard that is damaged under a live run may show on this rank alone."""
        clock = time.perf_counter()
        try:
            return next(works, None)
        except DamagedDataError as error:
            self._damage_here = error
            return None
        finally:
            self.ledger.seconds += time.perf_counter() - clock

    def _agree(self) -> tuple[bool, bool]:
        """Agree among the ranks whether to stop, and whether the clock asks for a checkpoint."""
        overdue = self.ranks.main and self.saves.is_overdue()
        votes = [self.stop.pending(), overdue, self._damage_here is not None]
        stop_votes, save_votes, damage_votes = self.ranks.sum(votes)
        if damage_votes:
            self._damage = next(filter(None, self.ranks.gather(self._damage_here)))
        return stop_votes + damage_votes > 0, save_votes > 0

    def _log_is_due(self, step: Step, record: dict[str, Any]) -> bool:
        regular = step.number == 1 or step.number % self.recipe.log.every_steps == 0
        return regular or "val_nll" in record or "skipped" in record

    def _validate(self) -> dict[str, Any]:
        network = self.learner.network_of("ema")
        had_overfit = self.ledger.has_overfit
        record = self.validator.validate(network, self.ledger, micro=self.split.micro)
        del network
        self._keep_if_best(record["val_nll"])
        if self.ledger.has_overfit and not had_overfit and self.ledger.step < self.plan.last.number:
            logger.warning("%s", overfit_warning(self.folder, val_nll=record["val_nll"]))
        self.ledger.loss_trend = divergence.validated(self.ledger.loss_trend, record["val_nll"])
        self.facts |= self.validator.control_nlls
        return record

    def _keep_if_best(self, nll: float) -> None:
        """A full disk must not end the run here, before it has tried to save a checkpoint."""
        if not math.isfinite(nll) or (self._best and nll >= self._best.val_nll):
            return
        step = self.ledger.step
        best = Best(step=step, epochs=self.plan.epochs_after(step), val_nll=nll)
        config = self.plan.model_config(self.ledger.flops).model_copy(update={"best": best})
        try:
            self._save_model(self.folder.best, config)
        except OSError as error:
            logger.warning("the best weights so far, of step %d, are not kept: %s", step, error)
            return
        self._best = best

    def _log(self, record: dict[str, Any]) -> None:
        ledger = self.ledger
        for name, window in ledger.windows.items():
            record |= window.figures(name)
        ledger.windows = {}
        record |= {"skipped_steps": ledger.step - ledger.updates, "healthy": ledger.is_healthy}
        record |= self.pace.figures(ledger)
        if self.metrics is not None:
            self.metrics.write(record)

    def _index(self) -> Index:
        return Index(
            ledger=self.ledger.model_copy(),
            parts=[],
            record=self.record,
            choices=self.choices,
            branch_point=self._branch_points.get(self.ledger.step),
        )

    def _complete_checkpoint(self, folder: Path, index: Index) -> None:
        if self.metrics is not None:
            self.metrics.flush()
        write_bytes(RunFolder(folder).recipe_file, to_toml(self.recipe).encode())
        config = self.plan.model_config(index.ledger.flops)
        describe_model(config, self.plan.data.folders[0], folder, index.weights_sha256)

    def _keep_for_good(self, step: Step) -> None:
        """Save milestones before any checkpoint of this step, so that a resumed run lacks none."""
        if step.number in self._milestones:
            config = self.plan.model_config(step.flops)
            config = config.model_copy(update={"milestone": self._milestones[step.number]})
            self._save_model(self.folder.milestones / step_name(step.number), config)
        if step.number in self._branch_points:
            self.saves.save_now()
            kept = self.folder.checkpoints / step_name(step.number)
            logger.info("%s is kept as a branch point", kept)

    def _save_final_model(self) -> None:
        if not all(map(math.isfinite, self.ledger.val_nll_by_loops.values())):
            self._give_up("its validation NLL is not finite")
        self._save_model(self.folder.model, self.plan.model_config(self.ledger.flops))

    def _save_model(self, folder: Path, config: ModelConfig) -> None:
        weights = self.learner.averaged_weights()
        write = partial(save_tensors, tensors=weights)
        self.ranks.on_main(lambda: save_model(folder, config, write, self.plan.data.folders[0]))

    def _summarize(self, status: str, ledger: Ledger) -> None:
        self.ranks.on_main(
            lambda: write_summary(self.folder, self.plan, ledger, status, **self.facts)
        )

    def _announce(self) -> None:
        plan = self.plan
        split = self.split
        logger.info(
            "%s at %s: %s parameters, %s steps, %.3g FLOPs, into %s",
            self.recipe.name,
            self.recipe.size,
            f"{plan.parameters:,}",
            f"{plan.last.number:,}",
            plan.last.flops,
            self.folder.path,
        )
        logger.info(
            "ZeRO-%d in %s on %s: %d ranks x %d micro-batches x %d rows; %s epochs",
            self.facts["zero_stage"],
            self.learner.precision,
            self.ranks.device.type,
            split.ranks,
            split.accumulation,
            split.micro,
            ", ".join(f"{epochs:.2f}" for epochs in plan.epochs),
        )
        if repetition := too_much_repetition(plan):
            logger.warning("%s", repetition.warning)
        for loops in self.feed.fullest_loops[:-1]:
            rows = self.choices.micro_batch_by_loops[loops - 1]
            logger.info("a step with up to %d loops takes %d rows at once", loops, rows)
