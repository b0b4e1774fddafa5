"""Unmasking in a chosen order: the most confident positions first, or from left to right."""

import numpy as np
import torch

from pretrain.draws import Bools, Floats
from pretrain.network.vocabulary_head import chunks
from pretrain.sampling.process import Process


def _time(process: Process, masked: Bools) -> Floats:
    """For a network that is conditioned on time: the share of the row that is still masked."""
    return masked.sum(1) / np.maximum(process.free.sum(1), 1)


def most_confident_first(process: Process) -> None:
    """Each step commits the `top_k` masked positions with the largest max_j f_j."""
    masked, u = process.free.copy(), process.draws.per_position("token", process.length)
    while masked.any():
        states, confidence = (
            process.states(masked, _time(process, masked)),
            np.full(masked.shape, -np.inf),
        )
        confidence[masked] = (
            torch.cat(
                [
                    process.network.output.logits(states[chunk]).double().log_softmax(1).amax(1)
                    for chunk in chunks(len(states), process.device)
                ]
            )
            .cpu()
            .numpy()
        )
        rank = np.argsort(np.argsort(-confidence, axis=1, kind="stable"), axis=1)
        chosen = masked & (rank < process.settings.top_k)
        process.commit(chosen, process.draw(states[process.tensor(chosen[masked])], u[chosen]))
        masked &= ~chosen


def leftmost_first(process: Process) -> None:
    masked, u = process.free.copy(), process.draws.per_position("token", process.length)
    while masked.any():
        chosen = masked & (masked.cumsum(1) == 1)
        process.commit(
            chosen, process.draw(process.states(chosen, _time(process, masked)), u[chosen])
        )
        masked &= ~chosen
