"""Decoding one row: block diffusion against MDLM and cached `ar`, and a sampler's own work.

Usage: python benchmarks/decoding.py --size 170m [--tokens-a-call 4] [--calls 4] [RUN FLAGS]

All of MDLM's calls cost about the same, so only the first `--calls` of them are timed.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from unittest.mock import patch

import numpy as np
from passes import configured, random_network

from pretrain.cli.run_flags import add_run_flags
from pretrain.device import default_device, keep_freed_memory, seconds_of
from pretrain.draws import Draws
from pretrain.network.config import CAUSAL, NetworkConfig, Pattern
from pretrain.network.transformer import LoopedTransformer
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.process import Canvas, Process

SAMPLERS = ("ancestral", "spread", "remask", "threshold", "entropy-bound")


class _Enough(Exception):
    pass


@dataclass
class Timing:
    """`in_network` is the time of the blocks and the vocabulary projection."""

    seconds: float = 0.0
    in_network: float = 0.0
    calls: int = 0

    def timed(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*arguments: Any, **keywords: Any) -> Any:
            results = []
            self.in_network += seconds_of(
                lambda: results.append(work(*arguments, **keywords)), default_device()
            )
            return results[0]

        return wrapped


def decode(network: LoopedTransformer, most_calls: int | None = None, **settings: Any) -> Timing:
    config = network.config
    noise = noise_kind("none" if config.causal else "masked")
    free = np.arange(config.length)[None] > 0
    timing = Timing()

    def watch(_: object) -> None:
        if most_calls is not None and process.calls[0] >= most_calls:
            raise _Enough

    process = Process(
        network,
        Canvas(np.zeros(free.shape, np.int64), free),
        Draws(seed=0, step=0, rows=np.arange(1), batch_size=1),
        noise.sampling(config.length, trained_loops=1, **settings),
        watch=watch,
    )
    start = time.perf_counter()
    with (
        patch.object(network, "forward", timing.timed(network.forward)),
        patch.object(network.output, "logits", timing.timed(network.output.logits)),
        suppress(_Enough),
    ):
        noise.fill(process)
    return replace(timing, seconds=time.perf_counter() - start, calls=int(process.calls[0]))


def compare_decoding(config: NetworkConfig, tokens_a_call: int, most_calls: int) -> None:
    steps = config.length // tokens_a_call
    settings = {"sampler": "spread", "steps": steps}
    whole = decode(random_network(config).eval(), most_calls, **settings)
    seconds = {"mdlm": whole.seconds * steps / whole.calls}
    for size in (tokens_a_call, 4 * tokens_a_call):
        blocks = random_network(replace(config, pattern=Pattern("blocks", size))).eval()
        seconds[f"blocks of {size}"] = decode(blocks, **settings).seconds
    seconds["ar"] = decode(random_network(replace(config, pattern=CAUSAL)).eval()).seconds
    for name, own in seconds.items():
        print(
            f"{name:14}{own:9.1f} s, {seconds['mdlm'] / own:6.1f} times as fast as mdlm, "
            f"{seconds['ar'] / own:.2f} times as fast as ar"
        )


def compare_samplers(config: NetworkConfig) -> None:
    """At four steps, where a call has the most tokens to draw, and in the first two calls."""
    network = random_network(config).eval()
    for sampler in SAMPLERS:
        timing = decode(network, most_calls=2, sampler=sampler, steps=4)
        print(
            f"{sampler:14}{1 - timing.in_network / timing.seconds:6.1%} of a call is its own work"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--tokens-a-call", type=int, default=4)
    parser.add_argument("--calls", type=int, default=4)
    options = parser.parse_args()
    keep_freed_memory()
    config, _ = configured(options)
    compare_samplers(config)
    compare_decoding(config, options.tokens_a_call, options.calls)


if __name__ == "__main__":
    main()
