"""What a sweep's points will cost, and how far they are."""

import logging
from typing import Any

from pretrain.experiments.submission import plan_points, statuses
from pretrain.experiments.sweep import Sweep
from pretrain.planning.assumptions import Assumptions

logger = logging.getLogger(__name__)


def sweep_costs(sweep: Sweep, assumed: Assumptions) -> dict[str, Any]:
    plans = {name: entry.plan for name, entry in plan_points(sweep, needs_data=False)}
    for vocab in sorted({plan.network.vocab for plan in plans.values() if plan.corpus is None}):
        logger.info("no data, so the vocabulary is assumed to be %s", f"{vocab:,}")
    points = [
        {
            "name": name,
            "parameters": plan.parameters,
            "steps": plan.last.number,
            "tokens": plan.tokens(plan.last.number),
            "flops": plan.flops_to_run,
            "gpus": plan.recipe.engine.gpus,
            "gpu_hours": plan.flops_to_run / assumed.flops_per_gpu_hour,
        }
        for name, plan in plans.items()
    ]
    flops = sum(plan.flops_to_run for plan in plans.values())
    return {"points": points, "flops": flops, "gpu_hours": flops / assumed.flops_per_gpu_hour}


def sweep_progress(sweep: Sweep) -> list[dict[str, Any]]:
    """For each point, its status and what its summary last recorded."""
    status = statuses(sweep)
    points = []
    for point in sweep.points:
        summary = point.folder.latest_summary()
        facts = {key: summary.get(key) for key in ("steps", "planned_steps", "val_nll", "error")}
        points.append({"name": point.name, "status": status[point.name], **facts})
    return points
