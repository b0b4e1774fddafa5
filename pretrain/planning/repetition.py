"""How often a plan goes over its data, and whether its method bears that."""

import math
from typing import NamedTuple

from pretrain.planning.plan import Plan

# At this multiple of the `borne_epochs`, a run is past all that the study tried.
_HOPELESS = 100


class Repetition(NamedTuple):
    warning: str
    is_hopeless: bool


def borne_epochs(*, is_diffusion: bool) -> int:
    """Past these a model overfits without regularisation, by the study in docs/results.md."""
    return 12 if is_diffusion else 4


def too_much_repetition(plan: Plan) -> Repetition | None:
    if plan.corpus is None:
        return None
    noise = plan.recipe.objective.noise_kind
    # The study had fewer tokens than parameters. Beyond that, this growth is a guess.
    roominess = math.sqrt(max(1, plan.unique_tokens / plan.parameters))
    borne = round(roominess * borne_epochs(is_diffusion=noise.likelihood_is_bound))
    is_hopeless = max(plan.epochs) > _HOPELESS * borne
    repeated = [
        f"{epochs:,.0f} epochs of {folder}"
        for folder, epochs in zip(plan.corpus.folders, plan.epochs, strict=True)
        if epochs > borne * (_HOPELESS if is_hopeless else 1)
    ]
    if not repeated:
        return None
    factor = math.ceil(max(plan.epochs) / borne)
    lower = "the budget" if len(plan.epochs) == 1 else "the budget or that source's share"
    return Repetition(
        f"{plan.last.number:,} steps make {' and '.join(repeated)}, and past {borne} "
        f"{noise.model_phrase} may learn its data by heart; prepare {factor:,} times as much data, "
        f"divide {lower} by {factor:,}, or raise model.dropout and optimizer.weight_decay",
        is_hopeless=is_hopeless,
    )
