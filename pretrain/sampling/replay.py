"""A small batch's network call, recorded once as a CUDA graph and replayed for every step.

Such a call is hundreds of short kernels, and launching them takes far longer than they run. A
graph needs fixed shapes and addresses, so it computes every position of every row.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pretrain.network.inputs import Inputs
from pretrain.network.transformer import LoopedTransformer

logger = logging.getLogger(__name__)

# A larger batch keeps the GPU busy by itself, and gains more from leaving rows out.
_MOST_TOKENS = 4096
# The first call is plain, and loads the kernels. This many more are made both ways, and compared.
_CHECKED_CALLS = 2
_TOLERANCE = 0.01


def is_worth_replaying(network: LoopedTransformer, ids: Tensor) -> bool:
    """Mask noise is drawn on the host, which a graph cannot hold, and a cache's shapes grow."""
    config = network.config
    is_fixed = config.pattern.kind == "full" and not config.mask_noise
    return ids.is_cuda and ids.numel() <= _MOST_TOKENS and is_fixed


def record(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """The same call, on whatever its inputs hold by then. Each result overwrites the last."""
    graph = torch.cuda.CUDAGraph()
    # torch's own stream for recording lies on whichever device recorded first.
    stream = torch.cuda.Stream(device)
    # A training run's other threads, such as NCCL's, go on using the GPU meanwhile.
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        result = call()

    def replay() -> Tensor:
        with torch.cuda.device(device):
            graph.replay()
        return result

    return replay


class Replay:
    """Gives the hidden states [B, L, d] of inputs whose ids the sampler changes in place."""

    def __init__(self, network: LoopedTransformer, inputs: Inputs, *, loops: int) -> None:
        self._sigma = inputs.ids.new_zeros(len(inputs.ids), dtype=torch.float64)
        self._plain = partial(network, replace(inputs, sigma=self._sigma), loops=loops)
        self._recorded: Callable[[], Tensor] | None = None
        self._calls = 0

    def __call__(self, sigma: Tensor) -> Tensor:
        self._sigma.copy_(sigma)
        self._calls += 1
        if self._calls > 1 + _CHECKED_CALLS:
            return (self._recorded or self._plain)()
        states = self._plain()
        if self._calls > 1 and (problem := self._problem(right=states)):
            logger.warning("network calls cannot be replayed (%s), so sampling is slower", problem)
            self._recorded = None
            self._calls += _CHECKED_CALLS
        return states

    def _problem(self, right: Tensor) -> str | None:
        try:
            self._recorded = self._recorded or record(self._plain, right.device)
            # An empty graph would leave its last states in place, and those may be nearly right.
            self._recorded().fill_(torch.nan)
            error = (self._recorded() - right).norm() / right.norm()
        except RuntimeError as failure:
            return str(failure).strip().partition("\n")[0]
        return None if error < _TOLERANCE else "a replay gives other states"
