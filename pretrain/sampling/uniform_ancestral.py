"""The ancestral sampler for uniform noise: T steps of x_s ~ q(. | x_t, f), and a last call."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from pretrain.draws import Ints
from pretrain.network.vocabulary_head import chunks
from pretrain.noise import schedule, uniform
from pretrain.sampling.process import Process
from pretrain.sampling.tokens import distribution, draw_in_float32, invert


def sample_uniform(process: Process, *, predicts_posterior: bool, greedy: bool) -> None:
    """With `greedy`, the last call takes the argmax of f.

    A network that predicts p(x0 | x_t) only copies its input near t = 0, so for it the argmax
    replaces the last real step.
    """
    config, free, times = process.network.config, process.free, process.settings.times
    alphabet = uniform.Alphabet(config.vocab, config.mask_id)
    process.commit(free, alphabet.draw(process.draws.per_position("start", process.length))[free])
    alphas = [*schedule.alpha(times).tolist(), 1.0]
    calls = len(times) - (greedy and predicts_posterior)
    for step in range(calls):
        states = process.states(free, times[step])
        if greedy and step == calls - 1:
            tokens = process.draw(states, np.full(len(states), 0.5), greedy=True)
        else:
            tokens = _step(process, states, step, alphas, alphabet, predicts_posterior)
        process.commit(free, tokens)


def _step(
    process: Process,
    states: Tensor,
    step: int,
    alphas: list[float],
    alphabet: uniform.Alphabet,
    predicts_posterior: bool,
) -> Ints:
    settings, free, xt = process.settings, process.free, process.tensor(process.x[process.free])

    def weights(part: slice) -> Tensor:
        f = distribution(process.network.output, states[part], settings.temperature, settings.top_p)
        if predicts_posterior:
            f = uniform.leave_own_token_out(f, xt[part], alphas[step], alphabet.size)
        return uniform.posterior(f, xt[part], alphas[step], alphas[step + 1], alphabet)

    if settings.precision == "float32":
        ends = np.cumsum([0, *free.sum(1)])
        rows = (weights(slice(ends[row], ends[row + 1])) for row in range(len(free)))
        return np.concatenate(
            [draw_in_float32(w, process.draws, row, step) for row, w in enumerate(rows)]
        )
    u = process.tensor(
        replace(process.draws, step=step).per_position("token", process.length)[free]
    )
    parts = chunks(len(u), process.device)
    return np.concatenate([invert(weights(part), u[part]).cpu().numpy() for part in parts])
