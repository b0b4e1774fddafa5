"""The ancestral sampler of any noise: each call draws every free position anew, from t to s."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from pretrain.draws import Ints
from pretrain.sampling.process import Call, Process
from pretrain.sampling.tokens import Transition

# From f [n, V], x_t [n, 1], t and s to the law [n, V] of x_s.
ReverseStep = Callable[[Tensor, Tensor, float, float], Tensor]


def refine(
    process: Process,
    x1: Ints,
    times: Sequence[float],
    reverse_step: ReverseStep,
    *,
    ends_greedily: bool = False,
) -> Iterator[Call]:
    """Start from x1 [B, L], and make one call for each pair of the falling times."""
    free = process.free
    process.write(free, process.tensor(x1[free]))
    for step, (t, s) in enumerate(pairwise(times)):
        transition = _from_now(process, reverse_step, t=t, s=s)
        if ends_greedily and s == times[-1]:
            yield Call(free, t, draw=process.likeliest)
        elif process.settings.precision == "float32":
            yield Call(free, t, draw=partial(_in_float32, process, transition, step))
        else:
            yield Call(free, t, transition=transition)


def _from_now(process: Process, reverse_step: ReverseStep, *, t: float, s: float) -> Transition:
    xt = process.ids_at(process.free)[:, None]
    return lambda f, part: reverse_step(f, xt[part], t, s)


def _in_float32(process: Process, transition: Transition, step: int, states: Tensor) -> Tensor:
    def weights(part: slice) -> Tensor:
        return transition(process.distribution(states[part]), part)

    return process.draw_in_float32(process.free, weights, step)
