"""Autoregressive decoding with a key-value cache."""

import numpy as np
import torch

from pretrain.draws import Draws
from pretrain.network.cache import KeyValueCache
from pretrain.network.transformer import LoopedTransformer
from pretrain.sampling.canvas import Canvas, Filled, draw_tokens


@torch.no_grad()
def sample_left_to_right(
    network: LoopedTransformer, canvas: Canvas, draws: Draws, *, loops: int, temperature: float
) -> Filled:
    """Fill the free positions in order. The first position of each row must be given."""
    device, length = network.embedding.weight.device, canvas.ids.shape[1]
    u = draws.per_position("token", length)
    x, cache, seen = canvas.ids.copy(), KeyValueCache(length), 0
    columns = np.flatnonzero(canvas.free.any(axis=0))
    positions = range(columns[0], columns[-1] + 1)
    for position in positions:
        new = torch.from_numpy(x[:, seen:position]).to(device)
        states, seen = network(new, loops=loops, cache=cache)[:, -1], position
        tokens = draw_tokens(network.output, states, u[:, position], temperature)
        x[:, position] = np.where(canvas.free[:, position], tokens, x[:, position])
    return Filled(x, np.full(len(x), len(positions)), np.full(len(x), seen))
