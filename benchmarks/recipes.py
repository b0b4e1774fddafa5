"""Whether equal FLOPs is equal time: the executed FLOP/s of several recipes' whole steps.

Usage: python benchmarks/recipes.py --size 80m --set batch.size=2 [--recipes mdlm ...] [RUN FLAGS]

Each takes a step of its median cost on synthetic rows, through DeepSpeed.
"""

import argparse
from collections.abc import Callable
from functools import partial

from contest import race

from pretrain.batches import SyntheticRows
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.planning.plan import make_plan
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.step.feed import Feed
from pretrain.training.step.learner import Learner
from pretrain.training.tools.step_timing import typical_steps


def contender(flags: RunFlags) -> Callable[[], int]:
    """The work returns its executed FLOPs."""
    recipe, deepspeed = resolve(flags)
    deepspeed = deepspeed.variants(recipe)[0]
    plan = make_plan(recipe, needs_data=False)
    split = split_batch(recipe, ranks=1)
    (step,) = typical_steps(plan, count=1)
    rows = SyntheticRows(vocab=plan.network.vocab, length=plan.network.length)
    work = Feed(recipe, rows, split, rank=0).work(step)
    # A group of one rank outlives this block.
    with process_group(Place(), recipe.engine.timeout_minutes) as ranks:
        learner = Learner(plan, deepspeed, split, ranks)

    def learn() -> int:
        learner.learn(work.examples, step, work.tokens, recipe.optimizer.lr)
        return plan.accountant.executed(step.passes, step.loops, work.projections)

    return learn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser, recipe=False)
    parser.add_argument("--recipes", nargs="+", default=["mdlm", "loopmdm", "mcdlm"])
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    options.assignments += ["budget.steps=1000"]
    contenders = {name: partial(contender, run_flags(options, name)) for name in options.recipes}
    results = race(contenders, options.turns)
    rates = {name: result.value / result.seconds for name, result in results.items()}
    first = rates[options.recipes[0]]
    for name, rate in rates.items():
        print(f"{name:10} {rate:.3g} FLOP/s, {rate / first:.0%} of the first")


if __name__ == "__main__":
    main()
