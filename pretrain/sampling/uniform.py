"""The ancestral sampler for uniform noise: T steps of x_s ~ q(. | x_t, f), and a last call."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from pretrain.noise.schedule import alpha
from pretrain.noise.uniform import Alphabet, leave_own_token_out, posterior
from pretrain.sampling.process import Call, Process
from pretrain.sampling.tokens import Transition


def refine(process: Process, *, steps: int) -> Iterator[Call]:
    return _refining_calls(process, steps, greedy=False)


def refine_greedily(process: Process, *, steps: int) -> Iterator[Call]:
    """The last call takes the argmax of f.

    A network that predicts p(x0 | x_t) only copies its input near t = 0, so for it the argmax
    replaces the last real step.
    """
    return _refining_calls(process, steps, greedy=True)


def _refining_calls(process: Process, steps: int, *, greedy: bool) -> Iterator[Call]:
    free = process.free
    times = process.times(steps)
    alphabet = Alphabet(len(process.head.weight), process.head.mask_id)
    noise = alphabet.draw(process.draws.per_position("start", process.length))
    process.write(free, process.tensor(noise[free]))
    alphas = [*alpha(times).tolist(), 1.0]
    calls = len(times) - 1 if greedy and process.predicts_posterior else len(times)
    for step in range(calls):
        transition = _posterior_step(
            process, alphabet, alpha_t=alphas[step], alpha_s=alphas[step + 1]
        )
        if greedy and step == calls - 1:
            yield Call(free, times[step], draw=process.likeliest)
        elif process.settings.precision == "float32":
            yield Call(free, times[step], draw=partial(_in_float32, process, transition, step))
        else:
            yield Call(free, times[step], transition=transition)


def _posterior_step(
    process: Process, alphabet: Alphabet, *, alpha_t: float, alpha_s: float
) -> Transition:
    xt = process.ids_at(process.free)

    def transition(f: Tensor, part: slice) -> Tensor:
        if process.predicts_posterior:
            f = leave_own_token_out(f, xt[part], alpha=alpha_t, size=alphabet.size)
        return posterior(f, xt[part], alpha_t=alpha_t, alpha_s=alpha_s, alphabet=alphabet)

    return transition


def _in_float32(process: Process, transition: Transition, step: int, states: Tensor) -> Tensor:
    def weights(part: slice) -> Tensor:
        return transition(process.distribution(states[part]), part)

    return process.draw_in_float32(process.free, weights, step)
