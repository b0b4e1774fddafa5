"""The ancestral sampler for masking noise.

From t to s a masked position stays masked with probability s / t, whatever the network says. So
its reveal time is uniform and can be drawn at the start. Only the positions revealed in a step
are projected, and a row that reveals nothing in a step needs no network call.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from torch import Tensor

from pretrain.draws import Bools, Floats
from pretrain.sampling.process import FINAL_TIME, Call, Process


def random_order(process: Process, *, steps: int) -> Iterator[Call]:
    times = process.times(steps)
    if process.settings.precision == "float32":
        yield from _joint_float32(process, times)
        return
    reveal_time = times[0] * process.draws.per_position("reveal", process.length)
    # The last step goes on to t = 0, so that T steps take at most T calls.
    reveal_step = np.searchsorted(-times[:-1], -reveal_time) - 1
    for step in np.unique(reveal_step[process.free]):
        yield Call(process.free & (reveal_step == step), times[step])


def _joint_float32(process: Process, times: Floats) -> Iterator[Call]:
    """The references' sampler: one float32 draw over the tokens and the mask together."""
    mask_id = process.head.mask_id

    def draw(states: Tensor, *, masked: Bools, step: int, t: float, s: float) -> Tensor:
        def weights(part: slice) -> Tensor:
            joint = process.distribution(states[part]).float() * (t - s)
            joint[:, mask_id] = s
            return joint

        return process.draw_in_float32(masked, weights, step)

    for step, (t, s) in enumerate(pairwise(times)):
        masked = process.free & (process.x == mask_id)
        if masked.any():
            yield Call(masked, t, draw=partial(draw, masked=masked, step=step, t=t, s=s))
    left = process.free & (process.x == mask_id)
    if left.any():
        yield Call(left, FINAL_TIME, draw=process.likeliest)
