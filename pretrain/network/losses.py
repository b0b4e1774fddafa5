"""Per-position losses with their gradients in closed form.

Each takes one chunk of log-probabilities log q [n, V], which it may overwrite, and the slice of
its own positions that the chunk covers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SMOOTHING = 1e-4


class Gradient(NamedTuple):
    """d loss / d logits = scale [n] * direction [n, V]. Apart, they save a pass over V."""

    direction: Tensor
    scale: Tensor | float = 1.0


class PositionLoss(Protocol):
    def __call__(self, log_q: Tensor, chunk: slice, /) -> tuple[Tensor, Callable[[], Gradient]]:
        """The losses [n], and a function that computes their gradient if it is wanted."""


def _towards_token(log_q: Tensor, tokens: Tensor) -> Tensor:
    """q - onehot(tokens), written over log q."""
    q = log_q.exp_()
    return q.scatter_(1, tokens, q.gather(1, tokens) - 1)


@dataclass(frozen=True)
class CrossEntropy:
    """-log q[token]."""

    tokens: Tensor

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        tokens = self.tokens[chunk, None]
        return -log_q.gather(1, tokens)[:, 0], lambda: Gradient(_towards_token(log_q, tokens))


@dataclass(frozen=True)
class OneHotJSD:
    """JSD(onehot(token), q) = log 2 + (c log c - (1 + c) log(1 + c)) / 2, with c = q[token].

    Its gradient is that of cross-entropy times c log(1 + 1/c) / 2.
    """

    tokens: Tensor

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        tokens = self.tokens[chunk, None]
        log_c = log_q.gather(1, tokens)[:, 0]
        c = log_c.exp()
        scale = c * (c.log1p() - log_c) / 2
        values = math.log(2) - scale - c.log1p() / 2
        return values, lambda: Gradient(_towards_token(log_q, tokens), scale)


@dataclass(frozen=True)
class ForwardKL:
    """KL(p || q), where `target(chunk)` is log p. The gradient is q - p."""

    target: Callable[[slice], Tensor]

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        log_p = self.target(chunk)
        p = log_p.exp()
        return (log_p - log_q).mul_(p).sum(1), lambda: Gradient(log_q.exp_().sub_(p))


@dataclass(frozen=True)
class ReverseKL:
    """KL(q || p), where `target(chunk)` is log p. The gradient is q (log(q / p) - KL(q || p))."""

    target: Callable[[slice], Tensor]

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        r = log_q - self.target(chunk)
        q = log_q.exp_()
        values = (q * r).sum(1)
        return values, lambda: Gradient(r.sub_(values[:, None]).mul_(q))


@dataclass(frozen=True)
class SmoothedReverseKL:
    """KL(q || p) for a p that puts all but `SMOOTHING` on the token. A one-hot p gives infinity."""

    tokens: Tensor

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        log_p = torch.full_like(log_q, math.log(SMOOTHING / (log_q.shape[1] - 1)))
        log_p.scatter_(1, self.tokens[chunk, None], math.log1p(-SMOOTHING))
        return ReverseKL(lambda _: log_p)(log_q, chunk)


@dataclass(frozen=True)
class JSD:
    """KL(p || a) / 2 + KL(q || a) / 2 with a = (p + q) / 2, where `target(chunk)` is log p.

    With r = log(q / a), the gradient is q (r - KL(q || a)) / 2.
    """

    target: Callable[[slice], Tensor]

    def __call__(self, log_q: Tensor, chunk: slice) -> tuple[Tensor, Callable[[], Gradient]]:
        log_p = self.target(chunk)
        log_a = torch.logaddexp(log_p, log_q).sub_(math.log(2))
        from_p = log_p.exp().mul_(log_p - log_a).sum(1)
        r = log_a.neg_().add_(log_q)
        q = log_q.exp_()
        from_q = (q * r).sum(1)
        return (from_p + from_q) / 2, lambda: Gradient(r.sub_(from_q[:, None]).mul_(q), 0.5)
