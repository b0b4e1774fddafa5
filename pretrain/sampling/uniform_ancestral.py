"""The ancestral sampler for uniform noise: T steps of x_s ~ q(. | x_t, f), and a last call."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pretrain.losses.chunks import chunks
from pretrain.noise.schedule import alpha
from pretrain.noise.uniform import Alphabet, leave_own_token_out, posterior
from pretrain.sampling.process import Call, Process
from pretrain.sampling.tokens import invert


def refine(process: Process, *, greedy: bool) -> Iterator[Call]:
    """With `greedy`, the last call takes the argmax of f.

    A network that predicts p(x0 | x_t) only copies its input near t = 0, so for it the argmax
    replaces the last real step.
    """
    free = process.free
    times = process.settings.times
    noise = _alphabet(process).draw(process.draws.per_position("start", process.length))
    process.write(free, process.tensor(noise[free]))
    alphas = [*alpha(times).tolist(), 1.0]
    calls = len(times) - 1 if greedy and process.predicts_posterior else len(times)
    for step in range(calls):
        if greedy and step == calls - 1:
            yield Call(free, times[step], draw=process.likeliest)
        else:
            draw = partial(
                _step, process, step=step, alpha_t=alphas[step], alpha_s=alphas[step + 1]
            )
            yield Call(free, times[step], draw=draw)


def _alphabet(process: Process) -> Alphabet:
    return Alphabet(len(process.head.weight), process.head.mask_id)


def _step(process: Process, states: Tensor, *, step: int, alpha_t: float, alpha_s: float) -> Tensor:
    """x_s at the free positions."""
    alphabet = _alphabet(process)
    xt = process.ids_at(process.free)

    def weights_of(part: slice) -> Tensor:
        f = process.distribution(states[part])
        if process.predicts_posterior:
            f = leave_own_token_out(f, xt[part], alpha=alpha_t, size=alphabet.size)
        return posterior(f, xt[part], alpha_t=alpha_t, alpha_s=alpha_s, alphabet=alphabet)

    if process.settings.precision == "float32":
        return process.draw_in_float32(process.free, weights_of, step)
    draws = replace(process.draws, step=step)
    u = process.tensor(draws.per_position("token", process.length)[process.free])
    parts = chunks(len(u), process.head, torch.float64)
    return torch.cat([invert(weights_of(part), u[part]) for part in parts])
