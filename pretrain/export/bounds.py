"""The losses with which transformers' Trainer goes on training an exported diffusion model."""

import torch
from torch import Tensor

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


def uniform_bound(
    logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, *, in_noise: Tensor, predicts_posterior: bool
) -> Tensor:
    """UDLM's loss [N]: -alpha' / (K alpha) sum_j [H_j - R_j + R_j log(R_j / H_j)]."""
    size = int(in_noise.sum())
    alpha_t = alpha(t.double())[:, None]
    f = logits.double().softmax(1)
    if predicts_posterior:
        f = _without_own_token(f, xt, alpha_t, size)
    a = size * alpha_t * torch.nn.functional.one_hot(x0, len(in_noise)) + 1 - alpha_t
    b = size * alpha_t * f + 1 - alpha_t
    r = a / a.gather(1, xt[:, None])
    h = b / b.gather(1, xt[:, None])
    terms = (h - r + r * (r / h).log()) * in_noise
    return (terms * (1 - EPSILON) / (size * alpha_t)).sum(1).float()


def _without_own_token(f: Tensor, xt: Tensor, alpha_t: Tensor, size: int) -> Tensor:
    """The process weighs a position's own token in again, and it must not count twice."""
    is_own = torch.nn.functional.one_hot(xt, f.shape[1])
    f = f / (1 + is_own * (size * alpha_t / (1 - alpha_t)))
    return f / f.sum(1, keepdim=True)
