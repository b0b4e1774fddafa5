"""The losses with which transformers' Trainer goes on training an exported diffusion model."""

import torch
from torch import Tensor

from pretrain.losses.divergences import UniformBound
from pretrain.noise.schedule import EPSILON, MIN_TRAINING_TIME


def alpha(t: Tensor) -> Tensor:
    """The chance that a token is clean at the time t."""
    return 1 - (1 - EPSILON) * t


def training_times(rows: int, device: torch.device) -> Tensor:
    """Uniform, and spread evenly over the batch."""
    u = (torch.randperm(rows, device=device) + torch.rand(rows, device=device)) / rows
    return MIN_TRAINING_TIME + (1 - MIN_TRAINING_TIME) * u


def masked_bound(logits: Tensor, x0: Tensor, t: Tensor) -> Tensor:
    """MDLM's loss [N] at masked positions: -log f[x0] / t."""
    return torch.nn.functional.cross_entropy(logits, x0, reduction="none") / t


def uniform_bound(logits: Tensor, bound: UniformBound) -> Tensor:
    """UDLM's loss [N], by training's formula. That works in place, and has its own gradient."""
    values, gradient = bound.formula(
        logits.detach().double().log_softmax(1), *bound.arguments(slice(None))
    )
    direction, scale = gradient()
    zero_with_gradient = scale * (direction * (logits - logits.detach())).sum(1)
    return ((values + zero_with_gradient) * (1 - EPSILON) / (bound.size * bound.alpha)).float()
