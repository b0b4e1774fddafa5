"""All that an objective or an evaluation task in another package needs. These names are public.

docs/new-method.md shows them in use.
"""

from pretrain.batches import Batch
from pretrain.draws import Draws
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.statistics import mean, named
from pretrain.flops import Passes
from pretrain.losses.divergences import CrossEntropy, Gradient, PositionLoss
from pretrain.losses.fused import Loss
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
    "CrossEntropy",
    "Denoiser",
    "Draws",
    "Example",
    "Gradient",
    "Inputs",
    "Loss",
    "MaskedObjective",
    "Moment",
    "Objective",
    "Passes",
    "PositionLoss",
    "Result",
    "Scored",
    "TokenPrediction",
    "UniformObjective",
    "masked_at_random_times",
    "masked_inputs",
    "mean",
    "named",
]
