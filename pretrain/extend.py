"""All that an objective or an evaluation task in another package needs. These names are public.

docs/new-method.md shows them in use.
"""

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.statistics import mean, named
from pretrain.flops import Passes
from pretrain.objectives.autoregressive import Autoregressive
from pretrain.objectives.interface import (
    Denoiser,
    Example,
    Inputs,
    Moment,
    Objective,
    Scored,
    TokenPrediction,
)
from pretrain.objectives.masked_diffusion import (
    MaskedObjective,
    masked_at_random_times,
    masked_inputs,
)
from pretrain.objectives.uniform_diffusion import UniformObjective

__all__ = [
    "Autoregressive",
    "Batch",
    "Context",
    "Denoiser",
    "Draws",
    "Example",
    "Inputs",
    "MaskedObjective",
    "Moment",
    "Objective",
    "Passes",
    "Result",
    "Scored",
    "TokenPrediction",
    "UniformObjective",
    "masked_at_random_times",
    "masked_inputs",
    "mean",
    "named",
]
