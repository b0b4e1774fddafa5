"""Unmasking in a chosen order: the most confident positions first, or from left to right."""

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import Bools, Floats
from pretrain.losses.chunks import chunks
from pretrain.sampling.process import Process


def _time(process: Process, masked: Bools) -> Floats:
    """For a network that is conditioned on time: the share of the row that is still masked."""
    return masked.sum(1) / np.maximum(process.free.sum(1), 1)


def _confidence(process: Process, states: Tensor) -> Floats:
    """log max_j f_j for each of the hidden states."""
    parts = [
        process.network.output.logits(states[chunk]).double().log_softmax(1).amax(1)
        for chunk in chunks(len(states), process.network.output, torch.float64)
    ]
    return torch.cat(parts).cpu().numpy()


def most_confident_first(process: Process) -> None:
    """Each step commits the `top_k` masked positions with the largest max_j f_j."""
    masked = process.free.copy()
    u = process.draws.per_position("token", process.length)
    while masked.any():
        states = process.states(masked, _time(process, masked))
        confidence = np.full(masked.shape, -np.inf)
        confidence[masked] = _confidence(process, states)
        order = np.argsort(-confidence, axis=1, kind="stable")
        rank = np.argsort(order, axis=1)
        chosen = masked & (rank < process.settings.top_k)
        chosen_states = states[process.tensor(np.flatnonzero(chosen[masked]))]
        process.commit(chosen, process.draw(chosen_states, u[chosen]))
        masked &= ~chosen


def leftmost_first(process: Process) -> None:
    masked = process.free.copy()
    u = process.draws.per_position("token", process.length)
    while masked.any():
        chosen = masked & (masked.cumsum(1) == 1)
        states = process.states(chosen, _time(process, masked))
        process.commit(chosen, process.draw(states, u[chosen]))
        masked &= ~chosen
