"""Float64 sampling against the dense baseline, and what adaptive stopping saves.

Usage: python benchmarks/sampling.py --size 170m --set batch.size=1 [--steps 64] [RUN FLAGS]
       python benchmarks/sampling.py --size 50m --set batch.size=8 --adaptive 0.2 0.1
"""

import argparse
from collections.abc import Callable
from functools import partial

import dense
import numpy as np
from contest import Contender, race
from passes import configured, random_network

from pretrain.cli.run_flags import add_run_flags
from pretrain.device import default_device
from pretrain.draws import Draws
from pretrain.network.config import NetworkConfig
from pretrain.noise.kinds import noise_kind
from pretrain.sampling.process import Canvas, Process, Sampling


def ours(config: NetworkConfig, rows: int, settings: Sampling) -> Callable[[], int]:
    """The work returns its layer executions."""
    network = random_network(config).eval()
    free = np.ones((rows, config.length), bool)

    def work() -> int:
        canvas = Canvas(ids=np.zeros(free.shape, np.int64), free=free)
        draws = Draws(seed=0, step=0, rows=np.arange(rows), batch_size=rows)
        process = Process(network, canvas, draws, settings)
        noise_kind("masked").fill(process)
        return int(process.position_layers.sum()) // config.length

    return work


def baseline(config: NetworkConfig, rows: int, steps: int) -> Callable[[], int]:
    network = random_network(config).eval()

    def work() -> int:
        dense.sample(network, rows=rows, steps=steps)
        return rows * steps * config.layers

    return work


def choose_contenders(
    config: NetworkConfig, rows: int, options: argparse.Namespace
) -> dict[str, Contender]:
    """The first is the one that the others are compared with."""
    if not options.adaptive:
        settings = Sampling("ancestral", steps=options.steps, loops=1)
        return {
            "dense": partial(baseline, config, rows=rows, steps=options.steps),
            "ours": partial(ours, config, rows, settings),
        }
    contenders = {}
    for tolerance in [None, *options.adaptive]:
        name = f"adaptive {tolerance}" if tolerance else f"S = {options.loops}"
        settings = Sampling(
            "ancestral", steps=options.steps, loops=options.loops, adaptive=tolerance
        )
        contenders[name] = partial(ours, config, rows, settings)
    return contenders


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--adaptive", type=float, nargs="+", metavar="TOLERANCE")
    parser.add_argument("--loops", type=int, default=12, help="the most, with --adaptive")
    parser.add_argument("--turns", type=int, default=1)
    options = parser.parse_args()
    config, rows = configured(options)
    contenders = choose_contenders(config, rows, options)
    print(
        f"{config.layers} x {config.width}, {rows} rows of {config.length}, {options.steps} steps"
    )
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
