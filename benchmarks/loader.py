"""Corrupted tokens a second from one thread: shuffling, reading shards, and drawing the noise.

Usage: python benchmarks/loader.py --size 170m --data DIR [--recipes mdlm mcdlm ...] [RUN FLAGS]
"""

import argparse
import time

import torch

from pretrain.batches import Rows
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.planning.plan import make_plan
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import resolve
from pretrain.training.step.feed import Feed

STEPS = 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser, recipe=False)
    parser.add_argument("--recipes", nargs="+", default=["mdlm", "mcdlm", "udlm", "ar"])
    options = parser.parse_args()
    options.assignments += [f"budget.steps={STEPS}"]
    torch.set_num_threads(1)
    for name in options.recipes:
        recipe, _ = resolve(run_flags(options, name))
        plan = make_plan(recipe)
        rows = Rows(plan.corpus, "train", seed=0)
        feed = Feed(recipe, rows, split_batch(recipe, ranks=1), rank=0)
        start = time.perf_counter()
        for step in plan.steps():
            feed.work(step)
        rate = plan.tokens(STEPS) / (time.perf_counter() - start)
        print(f"{name:8} {rate / 1e6:5.1f} million tokens a second")


if __name__ == "__main__":
    main()
