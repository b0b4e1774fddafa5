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

from pretrain.draws import Bools
from pretrain.sampling.process import FINAL_TIME, Call, Process


def random_order(process: Process) -> Iterator[Call]:
    if process.settings.precision == "float32":
        yield from _joint_float32(process)
        return
    times = process.settings.times
    reveal_time = times[0] * process.draws.per_position("reveal", process.length)
    reveal_step = np.searchsorted(-times, -reveal_time) - 1
    for step in np.unique(reveal_step[process.free]):
        # One more "step" after the last fills what is left, by argmax.
        draw = process.likeliest if step == len(times) - 1 else None
        yield Call(process.free & (reveal_step == step), times[step], draw=draw)


def _joint_float32(process: Process) -> Iterator[Call]:
    """The references' sampler: one float32 draw over the tokens and the mask together."""
    mask_id = process.head.mask_id

    def draw(states: Tensor, *, masked: Bools, step: int, t: float, s: float) -> Tensor:
        def weights(part: slice) -> Tensor:
            joint = process.distribution(states[part]).float() * (t - s)
            joint[:, mask_id] = s
            return joint

        return process.draw_in_float32(masked, weights, step)

    for step, (t, s) in enumerate(pairwise(process.settings.times)):
        masked = process.free & (process.x == mask_id)
        if masked.any():
            yield Call(masked, t, draw=partial(draw, masked=masked, step=step, t=t, s=s))
    left = process.free & (process.x == mask_id)
    if left.any():
        yield Call(left, FINAL_TIME, draw=process.likeliest)
