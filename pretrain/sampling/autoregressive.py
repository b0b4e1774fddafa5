"""Left-to-right decoding with a key-value cache. The first position of a row must be given."""

import numpy as np

from pretrain.network.cache import KeyValueCache
from pretrain.sampling.process import Process


def decode_with_cache(process: Process) -> None:
    u = process.draws.per_position("token", process.length)
    cache, seen, columns = (
        KeyValueCache(process.length),
        0,
        np.flatnonzero(process.free.any(axis=0)),
    )
    for column in range(columns[0], columns[-1] + 1):
        states, seen = process.next_states(slice(seen, column), cache), column
        tokens = process.draw(states, u[:, column])
        process.commit(
            process.free & (np.arange(process.length) == column), tokens[process.free[:, column]]
        )
