"""The ancestral sampler for masking noise.

From t to s a masked position stays masked with probability s / t, whatever the network says. So
its reveal time is uniform and can be drawn at the start. Only the positions revealed in a step
are projected, and a row that reveals nothing in a step needs no network call.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from pretrain.losses.chunks import chunks
from pretrain.sampling.process import FINAL_TIME, Process
from pretrain.sampling.tokens import distribution, draw_in_float32


def sample_masked(process: Process) -> None:
    if process.settings.precision == "float64":
        _reveal_first(process)
    else:
        _joint_float32(process)


def _reveal_first(process: Process) -> None:
    times = process.settings.times
    reveal_time = times[0] * process.draws.per_position("reveal", process.length)
    reveal_step = np.searchsorted(-times, -reveal_time) - 1
    u = process.draws.per_position("token", process.length)
    for step in np.unique(reveal_step[process.free]):
        revealed = process.free & (reveal_step == step)
        states = process.states(revealed, times[step])
        # One more "step" after the last fills what is left, by argmax.
        is_extra = step == len(times) - 1
        process.commit(revealed, process.draw(states, u[revealed], greedy=is_extra))


def _joint_float32(process: Process) -> None:
    """The references' sampler: one float32 draw over the tokens and the mask together."""
    settings = process.settings
    head = process.network.output

    def joint(states: Tensor, *, t: float, s: float) -> Tensor:
        f = distribution(head, states, temperature=settings.temperature, top_p=settings.top_p)
        weights = f.float() * (t - s)
        weights[:, head.mask_id] = s
        return weights

    for step, (t, s) in enumerate(pairwise(settings.times)):
        masked = process.free & (process.x == head.mask_id)
        if not masked.any():
            return
        states_by_row = process.states(masked, t).split(masked.sum(1).tolist())
        tokens = []
        for row, states in enumerate(states_by_row):
            parts = chunks(len(states), head, torch.float64)
            weights = (joint(states[part], t=t, s=s) for part in parts)
            if parts:
                tokens.append(draw_in_float32(weights, process.draws, row=row, step=step))
        process.commit(masked, torch.cat(tokens))
    left = process.free & (process.x == head.mask_id)
    if left.any():
        process.commit(left, process.likeliest(process.states(left, FINAL_TIME)))
