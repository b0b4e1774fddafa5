"""The ancestral samplers of an exported model. They need only torch, and draw in float64."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

# From ids [B, L], a time and the positions [B, L] in question, the prediction f [N, V] there.
Predict = Callable[[Tensor, float, Tensor], Tensor]

EPSILON = 1e-3
FINAL_TIME = 1e-5


def alpha(t: float) -> float:
    """The chance that a token is clean at the time t."""
    return 1 - (1 - EPSILON) * t


def distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    if temperature == 0:
        return torch.nn.functional.one_hot(logits.argmax(1), logits.shape[1]).double()
    f = (logits.double() / temperature).softmax(1)
    if top_p == 1:
        return f
    falling, order = f.sort(1, descending=True)
    beyond = falling.cumsum(1) - falling >= top_p
    f = f.scatter(1, order, falling.masked_fill(beyond, 0))
    return f / f.sum(1, keepdim=True)


def _draw(weights: Tensor) -> Tensor:
    return torch.multinomial(weights, 1)[:, 0]


def _times(steps: int) -> list[float]:
    return torch.linspace(1, FINAL_TIME, steps + 1, dtype=torch.float64).tolist()


def unmask(x: Tensor, free: Tensor, predict: Predict, *, steps: int) -> Tensor:
    """Each free position holds the mask, and is revealed in a step that is drawn uniformly."""
    x = x.clone()
    reveal_step = torch.randint(steps, x.shape, device=x.device)
    for step, t in enumerate(_times(steps)[:-1]):
        revealed = free & (reveal_step == step)
        if revealed.any():
            x[revealed] = _draw(predict(x, t, revealed))
    return x


def refine(
    x: Tensor,
    free: Tensor,
    predict: Predict,
    *,
    steps: int,
    in_noise: Tensor,
    predicts_posterior: bool,
) -> Tensor:
    """For uniform noise over the tokens `in_noise` [V]: x_s ~ q(. | x_t, f), down to s = 0."""
    x = x.clone()
    uniform = in_noise.double() / in_noise.sum()
    size = int(in_noise.sum())
    x[free] = torch.multinomial(uniform, int(free.sum()), replacement=True)
    times = _times(steps)
    for t, s in pairwise([*times, 0.0]):
        f = predict(x, t, free)
        is_own = torch.nn.functional.one_hot(x[free], len(uniform))
        if predicts_posterior:
            # The position's own token is weighed in below, and must not count twice.
            f = f / (1 + is_own * (size * alpha(t) / (1 - alpha(t))))
            f = f / f.sum(1, keepdim=True)
        kept = alpha(t) / alpha(s)
        prior = alpha(s) * f + (1 - alpha(s)) * uniform
        likelihood = kept * is_own.double() + (1 - kept) / size
        x[free] = _draw(prior * likelihood)
    return x
