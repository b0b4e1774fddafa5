"""Uniform noise: q(x_t | x_0) = alpha_t onehot(x_0) + (1 - alpha_t) / K.

K counts the real tokens: the mask is never drawn.
Levels are [B] or [B, L]; ids and draws u are [B, L].
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import Floats, Ints
from pretrain.noise.schedule import EPSILON, at_positions

D_ALPHA = -(1 - EPSILON)


class Alphabet(NamedTuple):
    """The ids below `vocab`, less the mask."""

    vocab: int
    mask_id: int | None

    @property
    def size(self) -> int:
        return self.vocab if self.mask_id is None else self.vocab - 1

    def draw(self, u: Floats, excluded: list[Ints] | None = None) -> Ints:
        """Draw uniform tokens, leaving out at each position the distinct `excluded` ones too."""
        gaps: list[Ints | int] = [] if self.mask_id is None else [self.mask_id]
        # An insertion sort at all positions at once. np.sort would take them one by one.
        for gap in excluded or []:
            for index, other in enumerate(gaps):
                gaps[index] = np.minimum(other, gap)
                gap = np.maximum(other, gap)
            gaps.append(gap)
        tokens = (u * (self.vocab - len(gaps))).astype(np.int64)
        for skipped in gaps:
            tokens += tokens >= skipped
        return tokens


def bridge(
    x0: Ints, xt: Ints, alpha_t: Floats, alpha_s: Floats, size: int, u: Floats, random: Ints
) -> Ints:
    """Draw x_s ~ q(. | x_t, x_0), which keeps x_t, jumps to x_0, or takes a random token."""
    alpha_t = at_positions(alpha_t, u)
    alpha_s = at_positions(alpha_s, u)
    r = alpha_t / alpha_s
    keep = size * alpha_t * (xt == x0) + r - alpha_t
    jump = alpha_s - alpha_t
    choice = u * (keep + jump + (1 - r) * (1 - alpha_s))
    return np.where(choice < keep, xt, np.where(choice < keep + jump, x0, random))


def posterior(x: Tensor, xt: Tensor, alpha_t: float, alpha_s: float, alphabet: Alphabet) -> Tensor:
    """Return q(x_s | x_t, x) [N, V] for a distribution x [N, V] over clean tokens and x_t [N]."""
    r = alpha_t / alpha_s
    size = alphabet.size
    at = xt[:, None]
    weights = alpha_s * x + (1 - alpha_s) / size
    if alphabet.mask_id is not None:
        weights[:, alphabet.mask_id] = 0
    stay = weights.gather(1, at) * r
    weights = weights.mul_((1 - r) / size).scatter_add_(1, at, stay)
    return weights.div_(weights.sum(1, keepdim=True))


def leave_own_token_out(f: Tensor, xt: Tensor, alpha: float, size: int) -> Tensor:
    """Turn p(x_0 | x_t) into the prediction that ignores the position's own token, in place.

    `posterior` and the bound multiply that token's evidence in, and would count it twice.
    """
    at = xt[:, None]
    f.scatter_(1, at, f.gather(1, at) / (1 + size * alpha / (1 - alpha)))
    return f.div_(torch.sum(f, 1, keepdim=True))
