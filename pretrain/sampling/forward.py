"""Faster ways for a sampler to call the network: with a key-value cache, and as a CUDA graph."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import first_line
from pretrain.draws import Bools, Floats, Ints
from pretrain.network.attention import KeyValueCache
from pretrain.network.config import Pattern
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.transformer import LoopedTransformer

logger = logging.getLogger(__name__)
# A larger batch keeps the GPU busy by itself, and gains more from leaving rows out.
_MOST_TOKENS = 4096
# The first call is plain, and loads the kernels. This many more are made both ways, and compared.
_CHECKED_CALLS = 2
_TOLERANCE = 0.01


class Cached:
    """Calls from left to right on the rows `ids` [B, L], which the sampler changes in place.

    All rows share one key-value cache, whatever their prompts' lengths. A row is charged as it
    would be alone.
    """

    def __init__(
        self, network: LoopedTransformer, ids: Tensor, pattern: Pattern, *, loops: int
    ) -> None:
        self._network = network
        self._pattern = pattern
        self._ids = ids
        self._loops = loops
        self._cache = KeyValueCache(ids.shape[1])
        # The tokens that each row alone would have in its cache.
        self._kept = np.zeros(len(ids), np.int64)
        self._last_kept_state: Tensor | None = None

    def __call__(self, where: Bools, sigma: Floats) -> tuple[Tensor, Ints]:
        """Return the states [N, d] for these positions, and the tokens that each row has run."""
        columns = np.flatnonzero(where.any(axis=0))
        size = self._pattern.block_length
        start = int(columns[0]) // size * size
        end = min(start + size, where.shape[1])
        assert self._cache.length <= start <= columns[-1] < end
        if self._pattern.is_causal:
            states = self._run(until=start, sigma=None)[:, -1:]
            run_until = start
        else:
            states = self._block_states(start, end, sigma)
            run_until = end
        rows = where.any(axis=1)
        positions = np.where(rows, run_until - self._kept, 0)
        self._kept[rows] = start
        places = to_device(torch.from_numpy(np.flatnonzero(where[:, start:end])), states.device)
        return states.flatten(0, 1)[places], positions

    def _run(self, until: int, sigma: Tensor | None, sees: Tensor | None = None) -> Tensor:
        inputs = Inputs(self._ids[:, self._cache.length : until], sigma=sigma, sees=sees)
        return self._network(inputs, loops=self._loops, cache=self._cache)

    def _causal_before(self, start: int, end: int) -> Tensor:
        """Return who sees whom in a network that drafts, where only the open block sees ahead."""
        keys = torch.arange(end, device=self._ids.device)
        queries = keys[self._cache.length :, None]
        edge = self._network.config.document_edge
        documents = (self._ids[:, :end] == (-1 if edge is None else edge)).cumsum(1)
        in_document = documents[:, self._cache.length :, None] == documents[:, None]
        return ((keys <= queries) | (queries >= start)) & in_document

    def _block_states(self, start: int, end: int, sigma: Floats) -> Tensor:
        """A block's first call also stores the finished ones, whose last call still saw masks."""
        finished = start - self._cache.length
        is_noisy = np.arange(self._cache.length, end) >= start
        levels = to_device(torch.from_numpy(sigma[:, None] * is_noisy), self._ids.device)
        sees = self._causal_before(start, end) if self._network.config.causal else None
        states = self._run(until=end, sigma=levels, sees=sees)
        self._cache.forget_from(start)
        if not self._network.config.shift_outputs:
            return states[:, finished:]
        if finished:
            self._last_kept_state = states[:, finished - 1 : finished]
        first = states[:, -1:] if self._last_kept_state is None else self._last_kept_state
        return torch.cat([first, states[:, finished:-1]], dim=1)


def is_worth_replaying(network: LoopedTransformer, ids: Tensor) -> bool:
    """Mask noise is drawn on the host, which a graph cannot hold, and a cache's shapes grow.

    Those of another package's module may depend on the tokens.
    """
    config = network.config
    is_fixed = config.pattern.kind == "full" and not config.mask_noise and not config.modules
    return ids.is_cuda and ids.numel() <= _MOST_TOKENS and is_fixed


def record(call: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Record a call, to be run on what its inputs hold by then. Each result overwrites the last."""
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
    """A small batch's call, recorded once as a CUDA graph. The sampler changes the ids in place.

    Such a call is hundreds of short kernels, and launching them takes far longer than they run. A
    graph needs fixed shapes and addresses, so it computes the states [B, L, d] of all positions.
    """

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
            return first_line(failure)
        return None if error < _TOLERANCE else "a replay gives other states"
