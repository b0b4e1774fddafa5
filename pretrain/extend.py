"""All that an objective, a noise, a sampler or an evaluation task in another package needs.

These names are public, and docs/new-method.md shows them in use.
"""

from pretrain.data.batches import Batch as Batch
from pretrain.draws import Draws as Draws
from pretrain.evaluation.context import Context as Context
from pretrain.evaluation.context import Result as Result
from pretrain.evaluation.statistics import mean as mean
from pretrain.evaluation.statistics import named as named
from pretrain.flops import Passes as Passes
from pretrain.losses.divergences import CrossEntropy as CrossEntropy
from pretrain.losses.divergences import Gradient as Gradient
from pretrain.losses.divergences import PositionLoss as PositionLoss
from pretrain.losses.fused import Loss as Loss
from pretrain.losses.plain import PlainLoss as PlainLoss
from pretrain.network.config import Pattern as Pattern
from pretrain.network.inputs import Inputs as Inputs
from pretrain.network.vocabulary_head import REMOVED_LOGIT as REMOVED_LOGIT
from pretrain.noise.interface import Noise as Noise
from pretrain.noise.uniform import Alphabet as Alphabet
from pretrain.objectives.autoregressive import Autoregressive as Autoregressive
from pretrain.objectives.interface import Denoiser as Denoiser
from pretrain.objectives.interface import Example as Example
from pretrain.objectives.interface import Moment as Moment
from pretrain.objectives.interface import Objective as Objective
from pretrain.objectives.interface import Scored as Scored
from pretrain.objectives.interface import TokenPrediction as TokenPrediction
from pretrain.objectives.masked_diffusion import MaskedObjective as MaskedObjective
from pretrain.objectives.masked_diffusion import masked_at_random_times as masked_at_random_times
from pretrain.objectives.masked_diffusion import masked_inputs as masked_inputs
from pretrain.objectives.own_noise import NoiseObjective as NoiseObjective
from pretrain.objectives.uniform_diffusion import UniformObjective as UniformObjective
from pretrain.sampling.process import Call as Call
from pretrain.sampling.process import Process as Process
