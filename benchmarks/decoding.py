"""Decoding one row: block diffusion against MDLM and cached `ar`.

Usage: python benchmarks/decoding.py --size 170m [--tokens-a-call 4] [--calls 4] [RUN FLAGS]

All of MDLM's calls cost about the same, so only the first `--calls` of them are timed.
"""

import argparse
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from passes import configured, random_network

from pretrain.cli.flags import add_run_flags
from pretrain.device import keep_freed_memory
from pretrain.draws import Draws
from pretrain.network.config import CAUSAL, NetworkConfig, Pattern
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.process import PartialRows, Process


class _Enough(Exception):
    pass


def decode(network: LoopedTransformer, most_calls: int | None = None, **settings: Any) -> float:
    """Return the seconds for the whole row, or with `most_calls` for that many calls."""
    config = network.config
    noise = noise_kind("none" if config.causal else "masked")
    free = np.arange(config.length)[None] > 0

    def watch(_: object) -> None:
        if most_calls is not None and process.calls[0] >= most_calls:
            raise _Enough

    process = Process(
        network,
        PartialRows(np.zeros(free.shape, np.int64), free),
        Draws(seed=0, step=0, rows=np.arange(1), batch_size=1),
        noise.sampling(config.length, trained_loops=1, **settings),
        watch=watch,
    )
    start = time.perf_counter()
    with suppress(_Enough):
        noise.fill(process)
    torch.get_device_module(process.device).synchronize(process.device)
    return time.perf_counter() - start


def compare_decoding(config: NetworkConfig, tokens_a_call: int, most_calls: int) -> None:
    steps = config.length // tokens_a_call
    settings = {"sampler": "spread", "steps": steps}
    most_calls = min(most_calls, steps)
    first_calls = decode(random_network(config).eval(), most_calls, **settings)
    seconds = {"mdlm": first_calls * steps / most_calls}
    for size in (tokens_a_call, 4 * tokens_a_call):
        blocks = random_network(replace(config, pattern=Pattern("blocks", size))).eval()
        seconds[f"blocks of {size}"] = decode(blocks, **settings)
    seconds["ar"] = decode(random_network(replace(config, pattern=CAUSAL)).eval())
    for name, own in seconds.items():
        print(
            f"{name:14}{own:9.1f} s, {seconds['mdlm'] / own:6.1f} times as fast as mdlm, "
            f"{seconds['ar'] / own:.2f} times as fast as ar"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--tokens-a-call", type=int, default=4)
    parser.add_argument("--calls", type=int, default=4)
    options = parser.parse_args()
    keep_freed_memory()
    config, _ = configured(options)
    compare_decoding(config, options.tokens_a_call, options.calls)


if __name__ == "__main__":
    main()
