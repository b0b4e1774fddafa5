"""Peak memory of real training steps on the CPU, beside the estimate behind `pretrain plan`.

Usage: python benchmarks/memory.py --data DIR [RUN FLAGS]
       python benchmarks/memory.py --size 1b --set model.length=64 --network-only
"""

import argparse
import resource
import sys
import tempfile
import time

import torch

from pretrain.cli.main import main as pretrain
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.losses.divergences import CrossEntropy
from pretrain.losses.fused import Term, fused_loss
from pretrain.network.inputs import Inputs
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.memory import estimate_memory
from pretrain.planning.plan import Plan, make_plan
from pretrain.planning.step_layout import expected_layout, usable_memory
from pretrain.recipe.resolve import resolve


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def forward_and_backward(plan: Plan) -> None:
    network = LoopedTransformer(plan.network)
    length = plan.recipe.model.length
    ids = torch.randint(plan.network.vocab - 1, (1, length))
    start = time.perf_counter()
    weights = torch.ones(length) / length
    term = Term(positions=torch.arange(length), weights=weights, loss=CrossEntropy(ids[0]))
    hidden = network(Inputs(ids), loops=plan.recipe.loop.max)
    loss = fused_loss(network.output, hidden, [term]).total
    loss.backward()
    finite = all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())
    print(
        f"{plan.parameters:,} parameters, S = {plan.recipe.loop.max}, {length} tokens: loss "
        f"{loss.item():.3f}, finite gradients: {finite}, {time.perf_counter() - start:.0f} s, "
        f"peak {peak_gigabytes():.1f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    parser.add_argument("--network-only", action="store_true", help="one pass, with no optimizer")
    steps = ["--set=budget.steps=2", "--set=validation.rows=2", "--set=validation.count=1"]
    options = parser.parse_args([*steps, *sys.argv[1:]])
    recipe, deepspeed = resolve(run_flags(options))
    plan = make_plan(recipe, needs_data=not options.network_only)
    if options.network_only:
        forward_and_backward(plan)
        return
    with tempfile.TemporaryDirectory() as out:
        status = pretrain(["train", *steps, *sys.argv[1:], "--out", out])
    if status != 0:
        sys.exit(status)
    layout = expected_layout(plan, deepspeed, 1, "cpu", room=usable_memory("cpu"))
    parts = estimate_memory(plan, layout.deepspeed, layout.split, device="cpu")
    estimate = sum(parts.values()) / 1e9
    print(
        f"{plan.parameters:,} parameters: peak {peak_gigabytes():.2f} GB, estimate "
        f"{estimate:.2f} GB, ratio {peak_gigabytes() / estimate:.2f}"
    )


if __name__ == "__main__":
    main()
