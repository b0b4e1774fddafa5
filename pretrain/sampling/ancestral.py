"""The ancestral sampler for masking noise, with the reveals drawn before the tokens.

From t to s a masked position stays masked with probability s / t, whatever the network says. So
its reveal time is uniform and can be drawn at the start. Only the positions revealed in a step
are projected, and a row that reveals nothing in a step needs no network call.
"""

import numpy as np
import torch

from pretrain.draws import Draws
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise import masked
from pretrain.sampling.canvas import Canvas, Filled, draw_tokens

FINAL_TIME = 1e-5


@torch.no_grad()
def sample_ancestral(
    network: LoopedTransformer,
    canvas: Canvas,
    draws: Draws,
    *,
    steps: int,
    loops: int,
    temperature: float,
) -> Filled:
    device, length = network.embedding.weight.device, canvas.ids.shape[1]
    times = np.linspace(1, FINAL_TIME, steps + 1)
    # Step k goes from times[k] to times[k + 1]. "Step" `steps` fills what is left, by argmax.
    reveal_step = np.searchsorted(-times, -draws.per_position("reveal", length)) - 1
    u = draws.per_position("token", length)
    x = np.where(canvas.free, network.config.mask_id or 0, canvas.ids)
    calls = np.zeros(len(x), np.int64)
    for step in np.unique(reveal_step[canvas.free]):
        revealed = canvas.free & (reveal_step == step)
        rows = revealed.any(axis=1)
        sigma = torch.from_numpy(masked.sigma(np.full(rows.sum(), times[step]))).to(device)
        hidden = network(torch.from_numpy(x[rows]).to(device), loops=loops, sigma=sigma)
        states = hidden[torch.from_numpy(revealed[rows]).to(device)]
        heat = temperature if step < steps else 0.0
        x[revealed] = draw_tokens(network.output, states, u[revealed], heat)
        calls += rows
    return Filled(x, calls, calls * length)
