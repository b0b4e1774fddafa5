"""Divergences between the prediction q and a goal p, with their gradients in closed form.

A formula takes one chunk of log-probabilities log q [n, V], and that chunk's part of whatever
else it needs. It may overwrite any vocabulary-wide argument.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

SMOOTHING = 1e-4


class Gradient(NamedTuple):
    """d loss / d logits = scale [n] * direction [n, V]. Apart, they save a pass over V."""

    direction: Tensor
    scale: Tensor | float = 1.0


# The losses [n], and a function that computes their gradient if it is wanted.
Scores = tuple[Tensor, Callable[[], Gradient]]


class PositionLoss(Protocol):
    @property
    def formula(self) -> Callable[..., Scores]:
        """A plain function of log q and the arguments, so that it can be compiled."""

    def arguments(self, chunk: slice) -> tuple[Tensor | int, ...]:
        """Return the formula's arguments, with a row for each of this slice's positions."""


@dataclass(frozen=True)
class _AgainstTokens:
    tokens: Tensor

    def arguments(self, chunk: slice) -> tuple[Tensor]:
        return (self.tokens[chunk, None],)


@dataclass(frozen=True)
class _AgainstTarget:
    """`target(chunk)` is log p."""

    target: Callable[[slice], Tensor]

    def arguments(self, chunk: slice) -> tuple[Tensor]:
        return (self.target(chunk),)


def add_at(x: Tensor, tokens: Tensor, amounts: Tensor) -> Tensor:
    """Add amounts [n, 1] to x [n, V] at tokens [n, 1]."""
    if torch.compiler.is_compiling():
        # A comparison fuses with its neighbours, where a scatter would need x in memory.
        return x + amounts * (torch.arange(x.shape[1], device=x.device) == tokens)
    return x.scatter_add_(1, tokens, amounts)


def _towards_token(log_q: Tensor, tokens: Tensor) -> Tensor:
    """Return q - onehot(tokens)."""
    return add_at(log_q.exp_(), tokens, log_q.new_full(tokens.shape, -1))


class CrossEntropy(_AgainstTokens):
    """-log q[token]."""

    @staticmethod
    def formula(log_q: Tensor, tokens: Tensor) -> Scores:
        values = -log_q.gather(1, tokens)[:, 0]
        return values, lambda: Gradient(_towards_token(log_q, tokens))


class OneHotJSD(_AgainstTokens):
    """JSD(onehot(token), q) = log 2 + (c log c - (1 + c) log(1 + c)) / 2, with c = q[token].

    Its gradient is that of cross-entropy times c log(1 + 1/c) / 2.
    """

    @staticmethod
    def formula(log_q: Tensor, tokens: Tensor) -> Scores:
        log_c = log_q.gather(1, tokens)[:, 0]
        c = log_c.exp()
        scale = c * (c.log1p() - log_c) / 2
        values = math.log(2) - scale - c.log1p() / 2
        return values, lambda: Gradient(_towards_token(log_q, tokens), scale)


class ForwardKL(_AgainstTarget):
    """KL(p || q). The gradient is q - p."""

    @staticmethod
    def formula(log_q: Tensor, log_p: Tensor) -> Scores:
        p = log_p.exp()
        values = log_p.sub_(log_q).mul_(p).sum(1)
        return values, lambda: Gradient(log_q.exp_().sub_(p))


class ReverseKL(_AgainstTarget):
    """KL(q || p). The gradient is q (log(q / p) - KL(q || p))."""

    @staticmethod
    def formula(log_q: Tensor, log_p: Tensor) -> Scores:
        r = log_q - log_p
        q = log_q.exp_()
        values = r.mul_(q).sum(1)
        return values, lambda: Gradient(r.addcmul_(q, -values[:, None]))


class SmoothedReverseKL(_AgainstTokens):
    """KL(q || p) for a p that puts all but `SMOOTHING` on the token. A one-hot p gives infinity."""

    @staticmethod
    def formula(log_q: Tensor, tokens: Tensor) -> Scores:
        log_p = torch.full_like(log_q, math.log(SMOOTHING / (log_q.shape[1] - 1)))
        log_p.scatter_(1, tokens, math.log1p(-SMOOTHING))
        return ReverseKL.formula(log_q, log_p)


class JSD(_AgainstTarget):
    """KL(p || a) / 2 + KL(q || a) / 2 with a = (p + q) / 2.

    With r = log(q / a), the gradient is q (r - KL(q || a)) / 2.
    """

    @staticmethod
    def formula(log_q: Tensor, log_p: Tensor) -> Scores:
        log_a = torch.logaddexp(log_p, log_q).sub_(math.log(2))
        from_p = (log_p - log_a).mul_(log_p.exp_()).sum(1)
        r = log_a.neg_().add_(log_q)
        q = log_q.exp_()
        q_r = r.mul_(q)
        from_q = q_r.sum(1)
        values = (from_p + from_q) / 2
        return values, lambda: Gradient(q_r.addcmul_(q, -from_q[:, None]), scale=0.5)


@dataclass(frozen=True)
class Plus:
    """first + ratio * second, at the same positions, so that they are projected only once."""

    first: PositionLoss
    second: PositionLoss
    ratios: Tensor

    @property
    def formula(self) -> Callable[..., Scores]:
        return _sum_of(self.first.formula, self.second.formula)

    def arguments(self, chunk: slice) -> tuple[Tensor | int, ...]:
        (first,) = self.first.arguments(chunk)
        (second,) = self.second.arguments(chunk)
        return first, second, self.ratios[chunk]


@cache
def _sum_of(first: Callable[..., Scores], second: Callable[..., Scores]) -> Callable[..., Scores]:
    """Build the sum once for each pair, or every call would be compiled anew."""

    def formula(log_q: Tensor, for_first: Tensor, for_second: Tensor, ratios: Tensor) -> Scores:
        ratios = ratios.to(log_q.dtype)
        first_values, first_gradient = first(log_q.clone(), for_first)
        second_values, second_gradient = second(log_q, for_second)

        def gradient() -> Gradient:
            direction, scale = first_gradient()
            other, other_scale = second_gradient()
            direction.mul_((torch.ones_like(ratios) * scale)[:, None])
            return Gradient(direction.addcmul_(other, (ratios * other_scale)[:, None]))

        return first_values + ratios * second_values, gradient

    return formula


@dataclass(frozen=True)
class UniformBound:
    """The bound of uniform diffusion at one position, without a second vocabulary-wide tensor.

    It is sum_j [H_j - R_j + R_j log(R_j / H_j)], with R = a / a_i, H = b / b_i and i = x_t, where

        a = K alpha onehot(x0) + 1 - alpha,    b = K alpha q + 1 - alpha.

    It is computed from g = log(b / (1 - alpha)), which is small wherever q is, so that the sums
    over K tokens do not cancel. With `leave_one_out`, q first loses the evidence of x_t.
    """

    x0: Tensor
    xt: Tensor
    alpha: Tensor
    size: int
    leave_one_out: bool = False

    def arguments(self, chunk: slice) -> tuple[Tensor, Tensor, Tensor, int, bool]:
        x0 = self.x0[chunk, None]
        xt = self.xt[chunk, None]
        alpha = self.alpha[chunk, None].double()
        return x0, xt, alpha, self.size, self.leave_one_out

    @staticmethod
    def formula(
        log_q: Tensor, x0: Tensor, xt: Tensor, alpha: Tensor, size: int, leave_one_out: bool
    ) -> Scores:
        odds = size * alpha / (1 - alpha)
        if leave_one_out:
            log_q = add_at(log_q, xt, -odds.log1p().to(log_q.dtype)).log_softmax(1)
        q = log_q.exp_()
        scaled = q * odds.to(q.dtype)
        # From here a and b are in units of 1 - alpha, which R and H do not depend on.
        a_i = 1 + odds * (x0 == xt)
        b_i = 1 + scaled.gather(1, xt).double()
        b_0 = 1 + scaled.gather(1, x0).double()
        total = size + odds
        sum_g = scaled.log1p().sum(1, keepdim=True)
        values = total * (1 / b_i - 1 / a_i + (b_i / a_i).log() / a_i)
        values += ((1 + odds) * odds.log1p() - odds * b_0.log() - sum_g) / a_i

        def gradient() -> Gradient:
            # q_j dloss/dq_j, times a_i.
            pull = scaled.div_(1 + scaled).neg_()
            pull = add_at(pull, xt, (total * (1 - a_i / b_i) * (1 - 1 / b_i)).to(q.dtype))
            pull = add_at(pull, x0, (odds * (1 / b_0 - 1)).to(q.dtype))
            return Gradient(pull.addcmul_(q, -pull.sum(1, keepdim=True)), 1 / a_i[:, 0].to(q.dtype))

        return values[:, 0].to(q.dtype), gradient
