"""The ancestral sampler for uniform noise: T steps of x_s ~ q(. | x_t, f), and a last call."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pretrain.losses.chunks import chunks
from pretrain.noise import schedule, uniform
from pretrain.sampling.process import Process
from pretrain.sampling.tokens import distribution, draw_in_float32, invert


def sample_uniform(process: Process, *, greedy: bool) -> None:
    """With `greedy`, the last call takes the argmax of f.

    A network that predicts p(x0 | x_t) only copies its input near t = 0, so for it the argmax
    replaces the last real step.
    """
    free = process.free
    times = process.settings.times
    noise = _alphabet(process).draw(process.draws.per_position("start", process.length))
    process.commit(free, process.tensor(noise[free]))
    alphas = [*schedule.alpha(times).tolist(), 1.0]
    calls = len(times) - 1 if greedy and process.predicts_posterior else len(times)
    for step in range(calls):
        states = process.states(free, times[step])
        if greedy and step == calls - 1:
            tokens = process.likeliest(states)
        else:
            tokens = _step(process, states, step, alpha_t=alphas[step], alpha_s=alphas[step + 1])
        process.commit(free, tokens)


def _alphabet(process: Process) -> uniform.Alphabet:
    return uniform.Alphabet(process.network.config.vocab, process.network.config.mask_id)


def _step(process: Process, states: Tensor, step: int, *, alpha_t: float, alpha_s: float) -> Tensor:
    """x_s at the free positions."""
    settings = process.settings
    head = process.network.output
    alphabet = _alphabet(process)
    xt = process.ids_at(process.free)

    def posterior(part: slice) -> Tensor:
        f = distribution(head, states[part], temperature=settings.temperature, top_p=settings.top_p)
        if process.predicts_posterior:
            f = uniform.leave_own_token_out(f, xt[part], alpha=alpha_t, size=alphabet.size)
        return uniform.posterior(f, xt[part], alpha_t=alpha_t, alpha_s=alpha_s, alphabet=alphabet)

    tokens = []
    if settings.precision == "float32":
        row_ends = np.cumsum([0, *process.free.sum(1)])
        for row, (start, end) in enumerate(pairwise(row_ends)):
            parts = chunks(end - start, head, torch.float64)
            weights = (posterior(slice(start + p.start, start + p.stop)) for p in parts)
            if parts:
                tokens.append(draw_in_float32(weights, process.draws, row=row, step=step))
    else:
        draws = replace(process.draws, step=step)
        u = process.tensor(draws.per_position("token", process.length)[process.free])
        for part in chunks(len(u), head, torch.float64):
            tokens.append(invert(posterior(part), u[part]))
    return torch.cat(tokens)
