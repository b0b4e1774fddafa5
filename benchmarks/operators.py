"""The operators that one uncompiled bf16 step launches, and the bytes that they read and write.

Usage: python benchmarks/operators.py [--cases 170m 1b] [--set KEY=VALUE]...

Neither figure depends on the machine. Each case is an H100's step with its width, row length and
vocabulary divided by one factor, so that weights and activations keep their proportions.
"""

import argparse
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pretrain.batches import SyntheticRows
from pretrain.planning.plan import ASSUMED_VOCAB, make_plan
from pretrain.recipe.deepspeed_config import split_batch
from pretrain.recipe.resolve import RunFlags, resolve
from pretrain.training.launching.launch import Place
from pretrain.training.launching.process_group import process_group
from pretrain.training.step.feed import Feed
from pretrain.training.step.learner import Learner

MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "add_product")


def shrunk(*, width: int, factor: int) -> list[str]:
    sizes = {"width": width, "length": 1024, "vocab": ASSUMED_VOCAB}
    return [f"model.{key}={size // factor}" for key, size in sizes.items()]


CASES = {
    "170m": RunFlags(
        "mdlm",
        size="170m",
        ds_config="zero2",
        assignments=[*shrunk(width=768, factor=8), "batch.size=128", "batch.micro=32"],
    ),
    "1b": RunFlags(
        "loopmdm",
        size="1b",
        ds_config="zero1",
        assignments=[
            *shrunk(width=1792, factor=16),
            *("batch.size=32", "batch.micro=4", "loop.counts=fixed", "loop.max=6"),
        ],
    ),
}


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(
        self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = operator(*arguments, **keywords or {})
        name = operator.overloadpacket.__name__
        if operator.is_view or "empty" in name or "view" in name:
            return result
        kind = "matmuls and attention" if name in MATMULS or "attention" in name else "all others"
        written = arguments[0] if name == "add_product" else result
        tensors = [x for x in tree_leaves((arguments, written)) if isinstance(x, torch.Tensor)]
        self.launches[kind] += 1
        self.bytes[kind] += sum(tensor.nbytes for tensor in tensors)
        return result


def count_step(flags: RunFlags) -> Count:
    recipe, deepspeed = resolve(flags)
    deepspeed = deepspeed.variants(recipe)[0]
    deepspeed = replace(deepspeed, content=deepspeed.content | {"bf16": {"enabled": True}})
    plan = make_plan(recipe, needs_data=False)
    split = split_batch(recipe, ranks=1)
    rows = SyntheticRows(vocab=plan.network.vocab, length=plan.network.length)
    work = Feed(recipe, rows, split, rank=0).work(plan.last)
    with process_group(Place(), recipe.engine.timeout_minutes, "cpu") as ranks:
        learner = Learner(plan, deepspeed, split, ranks)
        with Count() as count:
            learner.learn(work.examples, work.step, work.tokens, recipe.optimizer.lr)
        learner.close()
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--set", action="append", default=[], dest="assignments")
    options = parser.parse_args()
    for name in options.cases:
        assignments = [*CASES[name].assignments, "budget.steps=1", *options.assignments]
        count = count_step(replace(CASES[name], assignments=assignments))
        for kind, launches in sorted(count.launches.items()):
            print(f"{name:5} {kind:22} {launches:7,} operators {count.bytes[kind] / 1e9:7.2f} GB")


if __name__ == "__main__":
    main()
