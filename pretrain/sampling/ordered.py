"""Unmasking in a chosen order: the most confident positions first, or from left to right."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import Bools, Floats
from pretrain.losses.chunks import chunks
from pretrain.sampling.process import Call, Process


def _time(process: Process) -> Floats:
    """For a network that is conditioned on time: the share of the row that is still masked."""
    return process.open.sum(1) / np.maximum(process.free.sum(1), 1)


def _confidence(process: Process, states: Tensor) -> Floats:
    """log max_j f_j for each of the hidden states."""
    parts = [
        process.head.logits(states[chunk]).double().log_softmax(1).amax(1)
        for chunk in chunks(len(states), process.head, torch.float64)
    ]
    return torch.cat(parts).cpu().numpy()


def most_confident_first(process: Process) -> Iterator[Call]:
    """Each step reveals the `top_k` masked positions with the largest max_j f_j."""

    def choose(states: Tensor) -> Bools:
        confidence = np.full(process.open.shape, -np.inf)
        confidence[process.open] = _confidence(process, states)
        order = np.argsort(-confidence, axis=1, kind="stable")
        rank = np.argsort(order, axis=1)
        return process.open & (rank < process.settings.top_k)

    while process.open.any():
        yield Call(process.open.copy(), _time(process), choose=choose)


def leftmost_first(process: Process) -> Iterator[Call]:
    while process.open.any():
        yield Call(process.open & (process.open.cumsum(1) == 1), _time(process))


def column_by_column(process: Process) -> Iterator[Call]:
    """For a causal network, whose rows share one cache. The first column must be given."""
    for column in np.flatnonzero(process.free.any(axis=0)):
        yield Call(process.free & (np.arange(process.length) == column))
