"""The ancestral sampler for masking noise.

From t to s a masked position stays masked with probability s / t, whatever the network says. So
its reveal time is uniform and can be drawn at the start. Only the positions revealed in a step
are projected, and a row that reveals nothing in a step needs no network call.
"""

from itertools import pairwise

import numpy as np

from pretrain.sampling.process import FINAL_TIME, Process
from pretrain.sampling.tokens import distribution, draw_in_float32


def reveal_first(process: Process) -> None:
    times, draws = process.settings.times, process.draws
    # One more "step" after the last fills what is left, by argmax.
    reveal_step = (
        np.searchsorted(-times, -times[0] * draws.per_position("reveal", process.length)) - 1
    )
    u = draws.per_position("token", process.length)
    for step in np.unique(reveal_step[process.free]):
        revealed = process.free & (reveal_step == step)
        states = process.states(revealed, times[step])
        process.commit(revealed, process.draw(states, u[revealed], greedy=step == len(times) - 1))


def joint_float32(process: Process) -> None:
    """The references' sampler: one float32 draw over the tokens and the mask together."""
    settings, head = process.settings, process.network.output
    for step, (t, s) in enumerate(pairwise(settings.times)):
        masked = process.free & (process.x == head.mask_id)
        if not masked.any():
            return
        tokens = []
        for row, states in enumerate(process.states(masked, t).split(masked.sum(1).tolist())):
            weights = distribution(head, states, settings.temperature, settings.top_p).float() * (
                t - s
            )
            weights[:, head.mask_id] = s
            tokens.append(draw_in_float32(weights, process.draws, row, step))
        process.commit(masked, np.concatenate(tokens))
    if (left := process.free & (process.x == head.mask_id)).any():
        states = process.states(left, FINAL_TIME)
        process.commit(left, process.draw(states, np.full(len(states), 0.5), greedy=True))
