"""Whether a run compiles its blocks and its loss."""

import logging
from functools import cache

import torch

from data_pipeline.errors import UserError
from pretrain.ranks import Ranks
from pretrain.recipe.schema import Recipe

logger = logging.getLogger(__name__)


def compiles(recipe: Recipe, ranks: Ranks) -> bool:
    """By default on a GPU, unless the run must be deterministic: kernels are chosen by timing.

    The answer is the same on all ranks, or their gradients would arrive in different orders.
    """
    asked = recipe.engine.compile
    by_default = ranks.device.type == "cuda" and not recipe.deterministic
    wanted = by_default if asked is None else asked
    if not wanted:
        return False
    problems = ranks.each(lambda: _compiler_problem(ranks.device))
    problem = next(filter(None, problems), None)
    if problem and asked:
        raise UserError(f"torch.compile fails on a rank ({problem}); unset engine.compile")
    if problem:
        logger.warning("torch.compile fails on a rank (%s), so the run is slower", problem)
    return not problem


@cache
def _compiler_problem(device: torch.device) -> str | None:
    """Compute nodes often lack the C compiler or the Python headers that it needs."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def graphs_compiled() -> int:
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])
