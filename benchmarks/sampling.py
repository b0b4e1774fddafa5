"""Float64 sampling against the dense baseline.

Usage: python benchmarks/sampling.py --size 170m --set batch.size=1 [--steps 64] [RUN FLAGS]
"""

import argparse
from collections.abc import Callable
from functools import partial

import dense
import numpy as np
from contest import race
from passes import configured, random_network

from pretrain.cli.flags import add_run_flags
from pretrain.device import default_device
from pretrain.draws import Draws
from pretrain.network.config import NetworkConfig
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.process import PartialRows, Process, Sampling


def ours(config: NetworkConfig, rows: int, steps: int) -> Callable[[], None]:
    network = random_network(config).eval()
    free = np.ones((rows, config.length), bool)
    settings = Sampling("ancestral", steps=steps, loops=1)

    def work() -> None:
        partial_rows = PartialRows(ids=np.zeros(free.shape, np.int64), free=free)
        draws = Draws(seed=0, step=0, rows=np.arange(rows), batch_size=rows)
        noise_kind("masked").fill(Process(network, partial_rows, draws, settings))

    return work


def baseline(config: NetworkConfig, rows: int, steps: int) -> Callable[[], None]:
    network = random_network(config).eval()

    def work() -> None:
        dense.sample(network, rows=rows, steps=steps)

    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    config, rows = configured(options)
    steps = options.steps
    print(f"{config.layers} x {config.width}, {rows} rows of {config.length}, {steps} steps")
    contenders = {
        "ours": partial(ours, config, rows=rows, steps=steps),
        "dense": partial(baseline, config, rows=rows, steps=steps),
    }
    race(contenders, options.turns, warm_up=default_device().type == "cuda")


if __name__ == "__main__":
    main()
