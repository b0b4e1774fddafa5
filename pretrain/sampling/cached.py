"""Network calls from left to right, with a key-value cache for each execution of a layer.

All rows of a batch share the cache, whatever their prompts' lengths. A row is charged as it would
be alone.
"""

import numpy as np
import torch
from torch import Tensor

from pretrain.draws import Bools, Floats, Ints
from pretrain.network.attention import KeyValueCache
from pretrain.network.inputs import Inputs, to_device
from pretrain.network.transformer import LoopedTransformer


class Cached:
    """Of the rows `ids` [B, L], which the sampler changes in place."""

    def __init__(self, network: LoopedTransformer, ids: Tensor, *, loops: int) -> None:
        self._network = network
        self._ids = ids
        self._loops = loops
        self._cache = KeyValueCache(ids.shape[1])
        # The tokens that each row alone would have in its cache.
        self._kept = np.zeros(len(ids), np.int64)
        self._last_kept_state: Tensor | None = None

    def __call__(self, where: Bools, sigma: Floats) -> tuple[Tensor, Ints]:
        """The states [N, d] that predict these positions, and the tokens that each row has run."""
        config = self._network.config
        columns = np.flatnonzero(where.any(axis=0))
        size = config.pattern.block_length
        start = int(columns[0]) // size * size
        end = min(start + size, where.shape[1])
        assert self._cache.length <= start <= columns[-1] < end
        if config.causal:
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

    def _run(self, until: int, sigma: Tensor | None) -> Tensor:
        new = self._ids[:, self._cache.length : until]
        return self._network(Inputs(new, sigma=sigma), loops=self._loops, cache=self._cache)

    def _block_states(self, start: int, end: int, sigma: Floats) -> Tensor:
        """A block's first call also stores the finished ones, whose last call still saw masks."""
        finished = start - self._cache.length
        is_noisy = np.arange(self._cache.length, end) >= start
        levels = to_device(torch.from_numpy(sigma[:, None] * is_noisy), self._ids.device)
        states = self._run(until=end, sigma=levels)
        self._cache.forget_from(start)
        if not self._network.config.shift_outputs:
            return states[:, finished:]
        if finished:
            self._last_kept_state = states[:, finished - 1 : finished]
        first = states[:, -1:] if self._last_kept_state is None else self._last_kept_state
        return torch.cat([first, states[:, finished:-1]], dim=1)
