"""Left-to-right decoding with a key-value cache. The first position of a row must be given."""

import numpy as np

from pretrain.network.cache import KeyValueCache
from pretrain.sampling.process import Process


def decode_with_cache(process: Process) -> None:
    u = process.draws.per_position("token", process.length)
    cache = KeyValueCache(process.length)
    free_columns = np.flatnonzero(process.free.any(axis=0))
    seen = 0
    for column in range(free_columns[0], free_columns[-1] + 1):
        states = process.next_states(slice(seen, column), cache)
        seen = column
        tokens = process.draw(states, u[:, column])
        in_column = np.arange(process.length) == column
        free_rows = process.tensor(np.flatnonzero(process.free[:, column]))
        process.commit(process.free & in_column, tokens[free_rows])
