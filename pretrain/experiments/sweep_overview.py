"""What a sweep's points will cost, and how far they are."""

import logging
from typing import Any

from pretrain.experiments.submission import statuses
from pretrain.experiments.sweep import Sweep
from pretrain.experiments.sweep_plans import plan_points
from pretrain.planning.assumptions import Assumptions
from pretrain.planning.row_use import row_use

logger = logging.getLogger(__name__)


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


def sweep_progress(sweep: Sweep) -> list[dict[str, Any]]:
    """For each point, its status and what its summary last recorded."""
    status = statuses(sweep)
    points = []
    for point in sweep.points:
        summary = point.folder.latest_summary()
        facts = {key: summary.get(key) for key in ("steps", "planned_steps", "val_nll", "error")}
        points.append({"name": point.name, "status": status[point.name], **facts})
    return points
