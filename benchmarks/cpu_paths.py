"""What each special path for CPUs is worth on the whole step. One that gives under 5% should go.

Usage: python benchmarks/cpu_paths.py --size 50m --set batch.size=2 --set model.length=512
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

from contest import race
from recipes import contender

from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.recipe.resolve import RunFlags

ALL = "all paths"
SWITCHES = {
    "no strips": patch("pretrain.network.vocabulary_head.FEWEST_ROWS_FOR_STRIPS", math.inf),
    "no allocator setting": patch("pretrain.training.launching.device_choice.keep_freed_memory"),
}


def switched(name: str, flags: RunFlags) -> Callable[[], int]:
    if name != ALL:
        SWITCHES[name].start()
    return contender(flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser, recipe=False)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    options.assignments += ["budget.steps=1000"]
    flags = run_flags(options, "mdlm")
    contenders = {name: partial(switched, name, flags) for name in [ALL, *SWITCHES]}
    results = race(contenders, options.turns, keeps_memory=False)
    for name, result in results.items():
        print(f"{name:21} {result.seconds:.3f} s, {result.seconds / results[ALL].seconds:.0%}")


if __name__ == "__main__":
    main()
