"""The plan of a run: every step's loop count, cost and learning rate, known before it starts."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

import numpy as np

from data_pipeline.errors import UserError
from pretrain.data.batches import Corpus, Rows
from pretrain.data.row_order import DataPosition, Reshuffle
from pretrain.flops import Accountant
from pretrain.formats.model_folder import ModelConfig, find_model
from pretrain.formats.record import Lineage, Parent, RunRecord, read_record
from pretrain.formats.run_folder import RunFolder
from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import count_parameters
from pretrain.objectives.interface import Moment
from pretrain.objectives.stand_ins import plugin_facts
from pretrain.planning.initial_model import (
    adapted_as_recorded,
    adapted_to_loop,
    adapted_to_model,
    check_initial_model,
    lineage_after_model,
    position_after,
    with_unset,
)
from pretrain.planning.parent import checkpoint_in, lineage_after, read_source
from pretrain.planning.schedule import Step, StepSchedule, Totals, with_budget_in_steps
from pretrain.planning.training_data import TrainingData, open_data, training_data_of_run
from pretrain.recipe.precedence import scarce_data_settings
from pretrain.recipe.schema import Recipe
from pretrain.recipe.stored import recipe_of, to_tables

logger = logging.getLogger(__name__)

ASSUMED_VOCAB = 50_258
MAX_STEPS = 20_000_000
_SAMPLED_STEPS = 1024
_SCARCE_EPOCHS = 24


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    network: NetworkConfig
    corpus: Corpus | None
    teacher: "Plan | None" = None
    lineage: Lineage = field(default_factory=Lineage)
    training_data: TrainingData = field(default_factory=TrainingData)

    @property
    def data(self) -> Corpus:
        """The corpus of a plan that is to be trained. One that is only priced may have none."""
        assert self.corpus is not None
        return self.corpus

    @property
    def parent(self) -> Parent | None:
        return self.lineage.parent

    @property
    def inherited_flops(self) -> int:
        return self.lineage.inherited_flops

    @cached_property
    def record(self) -> RunRecord:
        facts = {
            "recipe": to_tables(self.recipe),
            "data_fingerprint": self.data.fingerprint,
            "training_data": self.training_data.folders,
            "keeps_unscored_rows": self.data.keeps_unscored_rows,
            "later_tokens_in_sight": self.data.later_tokens_in_sight(self.network.pattern),
            "planned_steps": self.last.number,
            "budget_flops": self.budget_flops,
        }
        return RunRecord.model_validate(dict(self.lineage) | facts)

    @cached_property
    def accountant(self) -> Accountant:
        return Accountant(self.network, self.recipe.budget.convention)

    @cached_property
    def parameters(self) -> int:
        return count_parameters(self.network)

    @property
    def active_parameters(self) -> int:
        """The parameters without those of the experts that a token does not choose."""
        return self.parameters - self.network.idle_parameters

    def _schedule_from(self, start: Totals) -> StepSchedule:
        have_begun = self.parent is not None and self.parent.loops_have_begun
        return StepSchedule(
            self.recipe,
            self.accountant,
            inherited=self.inherited_flops,
            start=start,
            loops_begin=0.0 if have_begun else self.recipe.loop.begin,
        )

    @cached_property
    def schedule(self) -> StepSchedule:
        if self.parent is None:
            return self._schedule_from(Totals(steps=0, flops=self.inherited_flops))
        return self._schedule_from(Totals(steps=self.parent.step, flops=self.parent.flops))

    def steps(self, after: int = 0) -> Iterator[Step]:
        """Yield every step that fits in the budget, after the parent's and after `after`."""
        return self.schedule.steps(after)

    def first_steps_past(self, shares: Sequence[float]) -> dict[int, float]:
        """Return the step in which the run reaches each share of its budget. 1 means the last.

        A budget in FLOPs includes the inherited ones. A share that a parent, a teacher or an
        initial model had already reached has no step.
        """
        budget = self.recipe.budget.flops

        def reaches(share: float, totals: Totals) -> bool:
            return share <= (totals.flops / budget if budget else self.schedule.progress_at(totals))

        found = {}
        for share in sorted(set(shares)):
            if not reaches(share, self.schedule.start):
                step = self.schedule.first_step(partial(reaches, share)) or self.last
                found[step.number] = share
        return found

    @cached_property
    def last(self) -> Step:
        self._check_length()
        if self.schedule.last is not None:
            return self.schedule.last
        if self.parent is not None:
            raise UserError(
                f"the budget is the total, and {self.parent.checkpoint} has already taken "
                f"{self.parent.step:,} steps and {self.parent.flops:.4g} FLOPs, which leaves under "
                "one step; raise --flops or budget.steps, or name an earlier checkpoint, such as "
                "one of checkpoint.branch_points"
            )
        if self.inherited_flops:
            raise UserError(
                f"the budget of {self.budget_flops:.4g} FLOPs is the total, and the initial "
                f"model has used {self.inherited_flops:.4g}, which leaves under one step; "
                "raise --flops, or set budget.steps"
            )
        drawn, coin = next(self.schedule.draws(first=1))
        loops = 1 if self.recipe.loop.begins_late else drawn
        passes = self.recipe.objective.passes(self.recipe.batch.size, Moment(0.0, coin))
        raise UserError(
            f"the budget of {self.budget_flops:,} FLOPs is under one step: the first costs "
            f"{self.accountant.charged(passes, loops):,}; raise --flops, or lower batch.size"
        )

    def _check_length(self) -> None:
        """Refuse a mistyped budget by its first steps' cost, since summing it could take hours."""
        about = self.recipe.budget.steps
        if about is None:
            start = self.schedule.start
            sample = list(islice(self.steps(), _SAMPLED_STEPS))
            if len(sample) < _SAMPLED_STEPS:
                return
            typical = (sample[-1].flops - start.flops) // len(sample)
            about = start.steps + (self.budget_flops - start.flops) // typical
        if about > MAX_STEPS:
            raise UserError(
                f"the budget is about {about:,} steps, over the limit of {MAX_STEPS:,}; "
                "lower it, or choose a larger --size or batch.size"
            )

    @property
    def budget_flops(self) -> int:
        return self.recipe.budget.flops or self.last.flops

    @property
    def flops_to_run(self) -> int:
        """The FLOPs that this run would spend, with its teacher's and without an earlier run's."""
        return self.last.flops - (0 if self.teacher else self.schedule.start.flops)

    def tokens(self, steps: int) -> int:
        """Return the tokens that the run has read by the end of that step."""
        rows = self.lineage.rows_read(steps, batch_size=self.recipe.batch.size)
        return rows * self.recipe.model.length

    @property
    def epochs(self) -> list[float]:
        """The epochs over each folder, with the rows that earlier models saw of the same data."""
        return self.corpus.epochs(self.final_position) if self.corpus else []

    @property
    def unique_tokens(self) -> float:
        """The tokens that the run can train on, without exact copies."""
        tokens = np.array([manifest.splits["train"].tokens for manifest in self.data.manifests])
        return float(self.data.share_used * tokens @ self.data.distinct_shares)

    def epochs_after(self, step: int) -> float:
        """Return the epochs of the most repeated folder by the end of that step."""
        return max(self.data.epochs(position_after(self.recipe, self.lineage.position, step)))

    @property
    def final_position(self) -> DataPosition:
        return position_after(self.recipe, self.lineage.position, steps=self.last.number)

    @cached_property
    def validation_corpus(self) -> Corpus:
        """The corpus without the held-out documents that another folder has taught the model."""
        return self.training_data.new_text_of(self.data)

    def training_rows(self) -> Rows:
        """Return the rows, of which step n reads the n-th batch."""
        return Rows(self.data, "train", seed=self.recipe.seed, start=self.lineage.position)

    @cached_property
    def warmup(self) -> float:
        """The length of the warm-up, as a share of the budget."""
        steps = self.recipe.optimizer.warmup_steps
        if steps is None:
            return self.recipe.optimizer.warmup
        unbroken = self._schedule_from(Totals(steps=0, flops=self.inherited_flops))
        share = next((step.moment.progress for step in unbroken.steps(after=steps)), 1.0)
        if self.parent is not None and self.parent.step >= steps:
            # Dearer steps, as with a larger batch, must not bring the warm-up back.
            return min(share, self.schedule.progress_at(self.schedule.start))
        return share

    def learning_rate(self, progress: float) -> float:
        """Return the rate: a linear warm-up, then constant, cosine, or stable and a decay (wsd)."""
        settings = self.recipe.optimizer
        warmup = self.warmup
        if progress < warmup:
            return settings.lr * progress / warmup
        decay_from = max(warmup, 1 - settings.decay)
        if settings.schedule == "cosine":
            height = (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
        elif settings.schedule == "wsd" and progress > decay_from:
            height = (1 - progress) / (1 - decay_from)
        else:
            return settings.lr
        return settings.lr * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * height)

    @property
    def validation_loops(self) -> list[int]:
        """The loop counts to validate. S = 0 shows whether the looped block has a job at all."""
        most = self.recipe.loop.max
        if most == 1:
            return [1]
        return sorted({0, 1, max(most // 4, 1), (most + 1) // 2, most})

    def model_config(self, flops: int | None = None) -> ModelConfig:
        """Return the config of the model that this run makes, at its end or after `flops`."""
        recipe = self.recipe
        return ModelConfig(
            network=self.network,
            objective=recipe.objective.model_dump(),
            noise=recipe.objective.noise,
            loops=recipe.loop.max,
            layout=self.data.layout,
            score_frame=recipe.data.score_frame,
            tokenizer=self.data.tokenizer,
            flops=flops or self.last.flops,
            convention=recipe.budget.convention,
            row_lengths=self._row_lengths,
            plugin=plugin_facts(recipe.objective),
            flops_are_known=self.lineage.flops_are_known,
            began_as_import=self.lineage.began_as_import,
            base=self.lineage.base,
            training_data=self.training_data.folders,
        )

    @property
    def is_given_lengths(self) -> bool:
        """Whether the model sees where each row ends, as one of whole, padded rows does."""
        padded = self.corpus is not None and self.corpus.layout == "padded"
        return padded and self.network.pattern.kind == "full"

    @cached_property
    def _row_lengths(self) -> list[int]:
        if self.corpus is None or not self.is_given_lengths:
            return []
        batch = Rows(self.corpus, "train", seed=0).read(np.arange(1024))
        return sorted((batch.corruptible | batch.frame).sum(1).tolist())


def make_plan(recipe: Recipe, run: RunFolder | None = None, *, needs_data: bool = True) -> Plan:
    """Open the recipe's data and check that the run is possible.

    `run` is the folder that it will train in. Once that has weights, its record says how the run
    began, whatever has become of its parent or its initial model.
    """
    record = _record_to_resume(run, recipe)
    source = None
    initial = None
    if record is None and recipe.continue_from:
        source = read_source(Path(recipe.continue_from))
        recipe = adapted_to_loop(recipe, source.recipe.loop)
    elif record is None and recipe.init_from:
        initial_folder, initial = find_model(recipe.init_from)
        recipe = adapted_to_model(recipe, initial)
    elif record and (recipe.continue_from or recipe.init_from):
        recipe = adapted_as_recorded(recipe, recipe_of(record))

    # The run goes on with the rows that it, its parent or its teacher began with.
    teachers_run = run.teacher if run else None
    begun = source.record if source else record or _record_to_resume(teachers_run, recipe.teacher)
    corpus = open_data(recipe, begun, initial, needs_data=needs_data)

    teacher = None
    if recipe.teacher is not None:
        recipe = with_budget_in_steps(recipe, corpus, Lineage())
        assert recipe.teacher is not None
        teacher = make_plan(recipe.teacher, teachers_run, needs_data=needs_data)
        _warn_of_shared_rate(recipe, recipe.teacher)

    lineage: Lineage
    if record:
        lineage = record
    elif source:
        lineage = lineage_after(source, recipe, corpus)
    elif initial:
        lineage = _with_first_row(lineage_after_model(initial_folder, initial, corpus), recipe)
    else:
        lineage = _with_first_row(_lineage_after_teacher(teacher, recipe), recipe)

    recipe = with_budget_in_steps(recipe, corpus, lineage)
    plan = Plan(
        recipe,
        _network(recipe, corpus, initial),
        corpus,
        teacher=teacher,
        lineage=lineage,
        training_data=training_data_of_run(recipe, corpus, lineage, has_checkpoint=bool(record)),
    )
    if start := (teacher.model_config() if teacher and corpus and not record else initial):
        check_initial_model(recipe, plan.network, corpus.tokenizer if corpus else None, start)
    # An impossible budget is refused here.
    _ = plan.last
    plan = _regularised_if_scarce(plan, record)
    if record is None:
        _check_late_loops(plan)
    return plan


def _regularised_if_scarce(plan: Plan, record: RunRecord | None) -> Plan:
    """Add the preset's settings for scarce data, where nothing else has set those keys.

    The budget is taken in epochs of the plain network, so that all methods of a comparison agree.
    """
    recipe = plan.recipe
    if plan.corpus is None or plan.corpus.layout != "packed" or recipe.init_from or recipe.teacher:
        return plan
    tables = scarce_data_settings(recipe.preset, noise=recipe.objective.noise)
    plain_epochs = plan.budget_flops / (3 * plan.accountant.forward(loops=1) * plan.unique_tokens)
    if not tables or plain_epochs <= _SCARCE_EPOCHS or plan.unique_tokens > plan.parameters:
        return plan
    for name, values in tables.items():
        if record is not None:
            # A run keeps what it began with.
            values = {key: record.recipe[name][key] for key in values}
        recipe = recipe.model_copy(update={name: with_unset(getattr(recipe, name), values)})
    return replace(plan, recipe=recipe, network=replace(plan.network, dropout=recipe.model.dropout))


def _record_to_resume(run: RunFolder | None, recipe: Recipe | None) -> RunRecord | None:
    if run is None or recipe is None or not run.has_weights:
        return None
    record = read_record(run.path)
    return None if record is None or changed_start(record, recipe) else record


def changed_start(record: RunRecord, recipe: Recipe) -> list[str]:
    """Say how the recipe's start differs from the run's. A start that is gone is taken on trust."""
    parent = record.parent
    if parent and recipe.continue_from:
        source = Path(recipe.continue_from)
        if parent.source == recipe.continue_from or not source.exists():
            return []
        if checkpoint_in(source)[1].weights_sha256 == parent.weights_sha256:
            return []
    if parent or recipe.continue_from:
        return [f"continue_from was {parent.checkpoint if parent else 'unset'}"]
    weights = record.initial_weights_sha256
    if weights and recipe.init_from and not Path(recipe.init_from).exists():
        return []
    named = find_model(recipe.init_from)[1].weights_sha256 if recipe.init_from else None
    return [] if named == weights else ["init_from names other weights than the run began with"]


def _lineage_after_teacher(teacher: Plan | None, recipe: Recipe) -> Lineage:
    if teacher is None:
        return Lineage()
    has_same_rows = teacher.recipe.model.length == recipe.model.length
    return Lineage(
        inherited_flops=teacher.last.flops,
        flops_are_known=teacher.lineage.flops_are_known,
        position=teacher.final_position if has_same_rows else None,
    )


def _with_first_row(lineage: Lineage, recipe: Recipe) -> Lineage:
    """Begin a mixture that nothing has read yet with a reshuffle, as `DataPosition` explains."""
    folders = len(recipe.data.folders)
    if lineage.position is not None or folders < 2:
        return lineage
    first = Reshuffle(row=0, seed=recipe.seed, taken=[0] * folders)
    return lineage.model_copy(update={"position": DataPosition(seed=recipe.seed, turns=[first])})


def _network(recipe: Recipe, corpus: Corpus | None, initial: ModelConfig | None) -> NetworkConfig:
    if corpus is None:
        vocab = recipe.model.vocab or (initial.network.vocab if initial else ASSUMED_VOCAB)
        return recipe.network(vocab, mask_id=vocab - 1)
    tokenizer = corpus.tokenizer
    eos = tokenizer.eos if recipe.data.within_documents else 0
    network = recipe.network(tokenizer.vocab_size, tokenizer.mask_id, eos=eos)
    for module in network.modules if corpus.row_layout.has_padding else ():
        if module.reads_padding:
            raise UserError(
                f"{module.kind} lets the padding of these rows affect their text; name `attended` "
                "in its `forward`, and leave out the positions where that is false"
            )
    return network


def _warn_of_shared_rate(student: Recipe, teacher: Recipe) -> None:
    if teacher.optimizer.lr == student.optimizer.lr:
        logger.warning(
            "the teacher is pretrained with the student's optimizer.lr = %g; "
            "teacher.optimizer.lr sets its own",
            student.optimizer.lr,
        )


def _check_late_loops(plan: Plan) -> None:
    """Refuse loops that no step would train. They would make samples dearer, and no better."""
    schedule = plan.schedule
    if not (plan.recipe.loop.begins_late and schedule.loops_begin):
        return
    past = schedule.first_step(lambda totals: schedule.progress_at(totals) >= schedule.loops_begin)
    # That step itself may loop, if a parent has ended past the share.
    if past is None or not any(step.loops > 1 for step in plan.steps(after=past.number - 1)):
        raise UserError(
            f"loop.begin = {schedule.loops_begin:g} is so late that none of the "
            f"{plan.last.number:,} steps would loop; lower it, raise the budget, or choose a "
            "recipe without loops"
        )
