"""Float64 sampling against the dense baseline, and what adaptive stopping saves.

Usage: python benchmarks/sampling.py --size 170m --set batch.size=1 [--steps 64] [RUN FLAGS]
       python benchmarks/sampling.py --size 50m --set batch.size=8 --adaptive 0.2 0.1
"""

import argparse
from collections.abc import Callable
from functools import partial

import dense
import numpy as np
from contest import race
from passes import configured, random_network

from pretrain.cli.run_flags import add_run_flags
from pretrain.device import default_device, keep_freed_memory
from pretrain.draws import Draws
from pretrain.network.config import NetworkConfig
from pretrain.sampling.choice import fill
from pretrain.sampling.process import Canvas, Process, Sampling


def ours(config: NetworkConfig, rows: int, settings: Sampling) -> Callable[[], int]:
    """The work returns its layer executions."""
    network, free = random_network(config).eval(), np.ones((rows, config.length), bool)
    if default_device().type == "cpu":
        keep_freed_memory()

    def work() -> int:
        canvas, draws = Canvas(free * 0, free), Draws(0, 0, np.arange(rows), rows)
        fill(
            process := Process(network, canvas, draws, settings), "masked", predicts_posterior=False
        )
        return int(process.position_layers.sum()) // config.length

    return work


def baseline(config: NetworkConfig, rows: int, steps: int) -> Callable[[], int]:
    network = random_network(config).eval()
    return lambda: len(dense.sample(network, rows, steps)) * steps * config.layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--adaptive", type=float, nargs="+", metavar="TOLERANCE")
    parser.add_argument("--loops", type=int, default=12, help="the most, with --adaptive")
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    (config, rows), steps = configured(options), options.steps
    if options.adaptive:
        contenders = {
            f"adaptive {tolerance}" if tolerance else f"S = {options.loops}": partial(
                ours, config, rows, Sampling("ancestral", steps, options.loops, adaptive=tolerance)
            )
            for tolerance in [None, *options.adaptive]
        }
    else:
        contenders = {
            "dense": partial(baseline, config, rows, steps),
            "ours": partial(ours, config, rows, Sampling("ancestral", steps, 1)),
        }
    print(f"{config.layers} x {config.width}, {rows} rows of {config.length}, {steps} steps")
    results = race(contenders, options.turns, warm_up=default_device().type == "cuda")
    first = next(iter(results.values()))
    for name, result in results.items():
        print(
            f"{name:14} {result.seconds:8.2f} s {result.peak_bytes / 1e9:6.2f} GB  "
            f"{first.seconds / result.seconds:.2f} times as fast: "
            f"{result.seconds / first.seconds:.1%} of the time, for "
            f"{result.value / first.value:.1%} of the layer executions"
        )


if __name__ == "__main__":
    main()
