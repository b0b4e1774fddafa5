"""DUO's Gaussian latent, w = sqrt(sigmoid(-gamma)) onehot(x0) + sqrt(sigmoid(gamma)) xi.

Its argmax is uniform noise. Only its largest entries matter, and order statistics draw those
directly. Everything here is in units of the noise's deviation, where x0's entry has the mean
mu = exp(-gamma / 2).
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from pretrain.draws import Draws, Floats, Ints
from pretrain.noise.uniform import Alphabet

# The papers give their ranges of gamma for GPT-2's tokens.
REFERENCE_SIZE = 50_257
_SPACING = 0.01


@cache
def _grid() -> tuple[Floats, Floats]:
    z = torch.arange(-10, 18, _SPACING, dtype=torch.float64)
    return z.numpy(), torch.special.log_ndtr(z).numpy()


def transformation(gamma: Floats, size: int) -> tuple[Floats, Floats]:
    """Return the alpha of argmax w, and d alpha / d gamma. This is DUO's operator T."""
    z, log_cdf = _grid()
    mu = np.exp(-gamma / 2)[:, None]
    density = np.exp(-((z - mu) ** 2) / 2 + (size - 1) * log_cdf) * _SPACING / np.sqrt(2 * np.pi)
    # The chance that x0's entry is the largest, and its derivative.
    p = density.sum(1)
    d_p = (density * -mu * (z - mu) / 2).sum(1)
    alpha = (size * p - 1) / (size - 1)
    d_alpha = size * d_p / (size - 1)
    return alpha, d_alpha


@cache
def carried_over(gamma: float, size: int) -> float:
    """Find the gamma that gives `size` tokens the alpha that this one gives GPT-2's."""
    if size == REFERENCE_SIZE:
        return gamma
    # Every command imports this file, and scipy takes half a second.
    from scipy.optimize import bisect

    def alpha(level: float, tokens: int) -> float:
        alphas, _ = transformation(np.array([level]), tokens)
        return float(alphas[0])

    goal = alpha(gamma, REFERENCE_SIZE)
    return float(bisect(lambda level: alpha(level, size) - goal, -5.0, 30.0, xtol=1e-14))


def _normal(u: Floats) -> Floats:
    return torch.special.ndtri(torch.from_numpy(u)).numpy()


@dataclass(frozen=True)
class Latent:
    """The noise xi [B, L, 1 + k] at x0 and at the k other `tokens` where it is largest."""

    tokens: Ints
    xi: Floats

    @classmethod
    def draw(cls, x0: Ints, alphabet: Alphabet, draws: Draws, others: int) -> "Latent":
        length = x0.shape[1]
        tokens = [x0]
        xi = [_normal(draws.per_position("latent", length))]
        log_cdf = np.zeros(x0.shape)
        for rank in range(1, min(others + 1, alphabet.size)):
            # The largest of n uniforms below c is c U^(1 / n).
            log_cdf += np.log(draws.per_position(f"latent {rank}", length)) / (alphabet.size - rank)
            xi.append(-_normal(-np.expm1(log_cdf)))
            tokens.append(
                alphabet.draw(draws.per_position(f"rival {rank}", length), excluded=tokens)
            )
        return cls(np.stack(tokens, -1), np.stack(xi, -1))

    def entries(self, gamma: Floats) -> Floats:
        entries = self.xi.copy()
        entries[..., 0] += np.exp(-gamma / 2)[:, None]
        return entries

    def argmax(self, gamma: Floats) -> Ints:
        largest = self.entries(gamma).argmax(-1, keepdims=True)
        return np.take_along_axis(self.tokens, largest, -1)[..., 0]

    def softmax(self, gamma: Floats, temperature: float) -> Floats:
        """Return softmax(w / temperature) over the drawn entries."""
        w = self.entries(gamma)
        # The other entries come in falling order. Far below the largest, exp is slow and nil.
        w -= np.maximum(w[..., :1], w[..., 1:2])
        w /= temperature * np.sqrt(1 + np.exp(-gamma))[:, None, None]
        np.exp(w.clip(min=-200, out=w), out=w)
        return w / (w @ np.ones((w.shape[-1], 1)))
