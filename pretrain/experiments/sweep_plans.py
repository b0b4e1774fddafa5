"""The plans of a sweep's points, what they cost, and the trunks that they share."""

import logging
from dataclasses import replace
from typing import Any

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint
from pretrain.experiments.comparison import Branch, Entry
from pretrain.experiments.sweep import Point, Sweep
from pretrain.formats.record import read_record
from pretrain.formats.run_folder import step_name
from pretrain.planning.assumptions import Assumptions
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.training_data import row_use
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import resolve
from pretrain.recipe.stored import read_resolved, result_settings

logger = logging.getLogger(__name__)


# A branch inherits the trunk's warm-up, which is longer than its own would be. Where that is more
# than this share of its stable part, the point starts a trunk of its own.
LONGEST_WARMUP = 0.25


def plan_points(
    sweep: Sweep, ranks: int | None = None, *, needs_data: bool = True
) -> dict[str, Entry]:
    entries = {}
    with progress("planning point", len(sweep.points), transient=True) as show:
        for done, point in enumerate(sweep.points):
            show(done, "")
            try:
                entries[point.name] = _plan_point(point, ranks, needs_data=needs_data)
            except UserError as error:
                raise UserError(f"the point {point.name}: {error}") from None
    return share_trunks(entries) if sweep.file.share_trunk else entries


def _plan_point(point: Point, ranks: int | None, *, needs_data: bool) -> Entry:
    recipe, deepspeed = resolve(replace(point.flags, out=point.folder.path), ranks)
    split_batch(recipe, ranks or recipe.engine.gpus)
    return Entry(make_plan(recipe, point.folder, needs_data=needs_data), deepspeed, point.folder)


def sweep_costs(sweep: Sweep, assumed: Assumptions) -> dict[str, Any]:
    entries = plan_points(sweep, needs_data=False)
    plans = [entry.plan for entry in entries.values()]
    for vocab in sorted({plan.network.vocab for plan in plans if plan.corpus is None}):
        logger.info("no data, so the vocabulary is assumed to be %s", f"{vocab:,}")
    corpora = (plan.corpus for plan in plans if plan.corpus is not None)
    for corpus in {(each.fingerprint, each.length): each for each in corpora}.values():
        row_use(corpus).warn()
    points = [
        {
            "name": name,
            "parameters": entry.plan.parameters,
            "steps": entry.plan.last.number,
            "tokens": entry.plan.tokens(entry.plan.last.number),
            "epochs": max(entry.plan.epochs, default=None),
            "flops": entry.flops_to_run,
            "gpus": entry.plan.recipe.engine.gpus,
            "gpu_hours": entry.flops_to_run / assumed.flops_per_gpu_hour,
        }
        for name, entry in entries.items()
    ]
    flops = sum(entry.flops_to_run for entry in entries.values())
    starts = (entry.branch or entry.plan.parent for entry in entries.values())
    return {
        "points": points,
        "flops": flops,
        "flops_saved": sum(start.flops for start in starts if start),
        "gpu_hours": flops / assumed.flops_per_gpu_hour,
    }


def share_trunks(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Let the points that differ only in their budget share the stable part of a `wsd` schedule.

    The largest budget is the trunk, and trains as it would alone. Each smaller one continues from
    the trunk's checkpoint at the step where its own decay begins. A point whose loops begin late
    leaves the trunk of the network without loops in the same way, at the latest where they begin,
    and one that drafts late leaves that of `ar`.

    Each trunk is returned before its branches. A point that has begun keeps its start.
    """
    shared = dict(entries)
    for family in _families(entries):
        trunks: list[str] = []
        for name in sorted(family, key=lambda name: _trunks_first(entries[name].plan)):
            entry = entries[name]
            begun = read_record(entry.folder.path)
            if begun and begun.parent:
                recipe = entry.plan.recipe.model_copy(update={"continue_from": begun.parent.source})
                shared[name] = replace(entry, plan=make_plan(recipe, entry.folder))
                continue
            branches = not begun and any(
                _branch_off(shared, name, trunk) for trunk in reversed(trunks)
            )
            if not branches and entry.plan.recipe.plain_until is None:
                trunks.append(name)
    return dict(sorted(shared.items(), key=lambda item: item[1].branch is not None))


def _trunks_first(plan: Plan) -> tuple[bool, int]:
    return plan.recipe.plain_until is not None, -plan.last.flops


def _families(entries: dict[str, Entry]) -> list[list[str]]:
    families: dict[str, list[str]] = {}
    for name, entry in entries.items():
        recipe = entry.plan.recipe
        if recipe.optimizer.schedule != "wsd":
            raise UserError(
                f'share_trunk needs optimizer.schedule = "wsd", and the point {name} has '
                f'"{recipe.optimizer.schedule}"'
            )
        drafts_late = recipe.objective.changes_at is not None
        if (
            (recipe.objective.has_schedule and not drafts_late)
            or recipe.init_from
            or recipe.continue_from
        ):
            logger.info(
                "%s shares no trunk, because its loss or its start follows its budget", name
            )
            continue
        settings = result_settings(recipe)
        for key in settings.keys() & {"budget.flops", "budget.steps"}:
            settings[key] = None
        if recipe.loop.starts_plain:
            settings = {key: settings[key] for key in settings if not key.startswith("loop.")}
        if drafts_late:
            settings = {key: settings[key] for key in settings if not key.startswith("objective.")}
            settings["objective.kind"] = "autoregressive"
        families.setdefault(
            fingerprint([sorted(settings.items()), recipe.data.model_dump()]), []
        ).append(name)
    return list(families.values())


def _budget(plan: Plan) -> int:
    return plan.recipe.budget.steps or plan.budget_flops


def _branch_off(entries: dict[str, Entry], name: str, trunk_name: str) -> bool:
    """Make the point a branch of the trunk, if it can be one."""
    entry = entries[name]
    trunk = entries[trunk_name]
    optimizer = entry.plan.recipe.optimizer
    ratio = _budget(entry.plan) / _budget(trunk.plan)
    own_share = 1 - optimizer.decay
    if (begin := entry.plan.recipe.plain_until) is not None:
        # At one budget the two have the same decay, too.
        own_share = begin if ratio == 1 else min(begin, own_share)
    # A trunk that has begun knows its branch points by this number, to the bit.
    share = own_share * _budget(entry.plan) / _budget(trunk.plan)
    has_own_warmup = optimizer.warmup_steps is not None or ratio == 1
    longest_warmup = share if has_own_warmup else LONGEST_WARMUP * share
    if not share or ratio > 1 or trunk.plan.warmup > longest_warmup:
        return False
    schedule = trunk.plan.schedule
    step = (
        schedule.first_step(lambda totals: schedule.progress_at(totals) >= share) or trunk.plan.last
    )
    checkpoint = (trunk.folder.checkpoints / step_name(step.number)).absolute()
    if step.number >= entry.plan.last.number or not _will_keep(trunk, share):
        return False
    if not checkpoint.exists() and trunk.folder.readable_summary().get("steps", 0) > step.number:
        logger.warning("%s is gone, so %s cannot branch off there", checkpoint, name)
        return False

    settings = trunk.plan.recipe.checkpoint
    kept = settings.model_copy(update={"branch_points": [*settings.branch_points, share]})
    entries[trunk_name] = _with_keys(trunk, checkpoint=kept)
    continued = _with_keys(entry, continue_from=str(checkpoint))
    entries[name] = replace(continued, branch=Branch(trunk_name, checkpoint, step.flops))
    return True


def _will_keep(trunk: Entry, share: float) -> bool:
    """A trunk that began before the sweep had this budget knows nothing of the branch point."""
    if not trunk.folder.has_begun:
        return True
    return share in read_resolved(trunk.folder.recipe_file).checkpoint.branch_points


def _with_keys(entry: Entry, **keys: object) -> Entry:
    return replace(
        entry, plan=replace(entry.plan, recipe=entry.plan.recipe.model_copy(update=keys))
    )
