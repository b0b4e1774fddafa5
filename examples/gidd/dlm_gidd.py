"""GIDD (arXiv 2503.04482): masking, with some uniform noise at the times between both ends.

    q(x_t | x) = ((1 - t) x + t mask + c_t uniform) / (1 + c_t),    c_t = B sqrt(t (1 - t))

B makes the share of random tokens `p_uniform` at t = 1/2. The model's marginal is q(x_t | f).
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from pretrain.extend import Alphabet, Draws, Noise, NoiseObjective


@dataclass(frozen=True)
class Hybrid(Noise):
    p_uniform: float

    def c(self, t: Tensor) -> Tensor:
        return 2 * self.p_uniform / (1 - self.p_uniform) * (t * (1 - t)) ** 0.5

    def marginal(self, x: Tensor, t: Tensor, alphabet: Alphabet) -> Tensor:
        is_mask = torch.arange(alphabet.vocab, device=x.device) == alphabet.mask_id
        noise = torch.where(is_mask, t, self.c(t) / alphabet.size)
        return ((1 - t) * x + noise) / (1 + self.c(t))

    def corrupt(self, x0: NDArray, t: NDArray, draws: Draws, alphabet: Alphabet) -> NDArray:
        u = draws.per_position("noise", x0.shape[1]) * (1 + self.c(t))
        random = alphabet.draw(draws.per_position("replacement", x0.shape[1]))
        return np.where(u < t, alphabet.mask_id, np.where(u < 1, x0, random))

    def bound(
        self, logits: Tensor, x0: Tensor, xt: Tensor, t: Tensor, alphabet: Alphabet
    ) -> Tensor:
        """w (KL(q(. | x0), q(. | f)) + r - log r - 1), where r = q(x_t | x0) / q(x_t | f).

        Relative to a random token, the marginals give a token a = 1 + odds x0 and b = 1 + odds f.
        Both give the mask the same.
        """
        random = self.c(t) / alphabet.size
        odds = (1 - t) / random
        log_b = (odds.to(logits.dtype) * logits.softmax(1)).log1p()
        a_log_a = (1 + odds) * odds.log1p()
        a_log_b = log_b.sum(1, keepdim=True) + odds * log_b.gather(1, x0)
        kl = random / (1 + self.c(t)) * (a_log_a - a_log_b)
        a = 1 + odds * (xt == x0)
        log_r = a.log() - log_b.gather(1, xt)
        w = torch.where(xt == alphabet.mask_id, 1, 1 / (2 * a)) / (t * (1 - t))
        return (w * (kl + log_r.expm1() - log_r))[:, 0]

    def transition(self, f: Tensor, xt: Tensor, t: float, s: float, alphabet: Alphabet) -> Tensor:
        """Bayes' rule. From s to t a token survives, or is replaced by one that ignores it."""
        time_t = f.new_full((1, 1), t)
        time_s = f.new_full((1, 1), s)
        survives = (1 - t) / (1 + self.c(t)) / ((1 - s) / (1 + self.c(s)))
        nothing = torch.zeros_like(f[:1])
        noise_t = self.marginal(nothing, time_t, alphabet)
        noise_s = self.marginal(nothing, time_s, alphabet)
        arrives = (noise_t - survives * noise_s)[0, xt]
        at_s = self.marginal(f, time_s, alphabet)
        joint = (arrives * at_s).scatter_add(1, xt, survives * at_s.gather(1, xt))
        return joint / joint.sum(1, keepdim=True)


class Gidd(NoiseObjective):
    """With `times = [2, 2]`, it trains with the paper's dynamic weights."""

    p_uniform: float = Field(default=0.1, gt=0, lt=1)

    @property
    def noise_kind(self) -> Noise:
        return Hybrid(self.p_uniform)
