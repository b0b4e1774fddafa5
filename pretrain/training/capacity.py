"""The largest micro-batch that a device has room for."""

import os
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import torch

from data_pipeline.errors import UserError
from pretrain.batches import RowSource
from pretrain.objectives.interface import Denoiser, to_device
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile, split_batch
from pretrain.recipe.memory import estimate_memory
from pretrain.recipe.plan import Plan
from pretrain.training.feed import Feed
from pretrain.training.learner import initial_network, precision_on
from pretrain.training.ranks import Ranks

# Larger micro-batches are no faster on a CPU.
CPU_TOKENS = 2048
# Of a GPU's memory, for its context, fragmentation and the communication library.
RESERVE = 0.08


def largest_split(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks
) -> BatchSplit:
    """The recipe's own split if it fixes one, and otherwise the largest that fits every rank."""
    batch, usual = plan.recipe.batch, split_batch(plan.recipe, ranks.world)
    on_cpu, share = ranks.device.type == "cpu", usual.accumulation * usual.micro
    most = min(share, max(1, CPU_TOKENS // plan.network.length)) if on_cpu else share
    splits = [
        replace(usual, accumulation=share // micro, micro=micro)
        for micro in range(1, most + 1)
        if share % micro == 0
    ]
    if batch.micro or batch.accumulation:
        splits = [usual]
    fits = (
        _fits_by_estimate(plan, deepspeed)
        if on_cpu
        else fits_by_trial(plan, deepspeed, rows, ranks)
    )
    # No trial involves another rank, so running out of memory leaves none of them waiting.
    count = min(ranks.each(lambda: bisect_left(splits, True, key=lambda split: not fits(split))))
    if not count:
        raise UserError(
            f"a micro-batch of {splits[0].micro} does not fit this device; lower batch.micro or "
            "model.length, set engine.activation_checkpointing=true, or use more ranks"
        )
    return splits[count - 1]


def _fits_by_estimate(plan: Plan, deepspeed: DeepSpeedFile) -> Callable[[BatchSplit], bool]:
    """A CPU process that tried too much would be killed, and get no error."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return lambda split: sum(estimate_memory(plan, deepspeed, split, "cpu").values()) < memory


def fits_by_trial(
    plan: Plan, deepspeed: DeepSpeedFile, rows: RowSource, ranks: Ranks
) -> Callable[[BatchSplit], bool]:
    """Runs the deepest pass, with ballast in place of the engine's state."""
    recipe, device = plan.recipe, ranks.device

    def attempt(split: BatchSplit) -> None:
        parts = estimate_memory(plan, deepspeed, split, device.type)
        dtype = getattr(torch, precision_on(device, deepspeed))
        network = initial_network(plan, device).to(dtype)
        if recipe.engine.activation_checkpointing:
            network.recompute_activations()
        state = sum(parts[name] for name in ("weights", "gradients", "optimizer", "averages"))
        size = max(0, state - dtype.itemsize * plan.parameters)
        _ballast = torch.empty(size, dtype=torch.uint8, device=device)
        example = Feed(recipe, rows, split, ranks.rank).rehearsal()[-1]
        denoiser = Denoiser(network, recipe.loop.deepest)
        to_device(example, device).loss(denoiser, denoiser).total.backward()

    def limit(share: float) -> None:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(share, device)

    def fits(split: BatchSplit) -> bool:
        limit(1 - RESERVE)
        try:
            attempt(split)
            outcome = True
        except torch.OutOfMemoryError:
            outcome = False
        limit(1.0)
        return outcome

    return fits
