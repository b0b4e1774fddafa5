"""What fits on this job's devices: by trial on a GPU, and by estimate on a CPU."""

import gc
from collections.abc import Sequence

import torch

from pretrain.batches import RowSource
from pretrain.objectives.interface import Denoiser, to_device
from pretrain.planning.memory import estimate_memory, muon_bytes
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import (
    GPU_RESERVE,
    Fits,
    StepLayout,
    best_layout,
    fits_by_estimate,
    usable_memory,
)
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile
from pretrain.training.feed import Feed
from pretrain.training.learner import initial_network, precision_on
from pretrain.training.ranks import Ranks


def search_layout(
    plan: Plan,
    deepspeed: DeepSpeedFile,
    splits: Sequence[BatchSplit],
    rows: RowSource,
    ranks: Ranks,
) -> StepLayout | None:
    """The best that fits every rank, or None. All ranks call this."""
    if ranks.device.type == "cpu":
        # A process that tried too much would be killed, and get no error.
        fits = fits_by_estimate(plan, "cpu", usable_memory("cpu"))
    else:
        fits = fits_by_trial(plan, rows, ranks)
    # No trial involves another rank, so running out of memory leaves none of them waiting.
    return best_layout(deepspeed, splits, fits, agree=lambda count: min(ranks.each(count)))


def fits_by_trial(plan: Plan, rows: RowSource, ranks: Ranks) -> Fits:
    """Runs the deepest pass, with ballast in place of the engine's state."""
    recipe = plan.recipe
    device = ranks.device

    def attempt(layout: StepLayout) -> None:
        parts = estimate_memory(plan, layout.deepspeed, layout.split, device.type)
        dtype = getattr(torch, precision_on(device, layout.deepspeed))
        network = initial_network(plan, device).to(dtype)
        if recipe.engine.activation_checkpointing:
            network.recompute_activations()
        state = sum(parts[name] for name in ("weights", "gradients", "optimizer", "averages"))
        size = max(0, state - dtype.itemsize * plan.parameters)
        _ballast = torch.empty(size, dtype=torch.uint8, device=device)
        example = Feed(recipe, rows, layout.split, ranks.rank).rehearsal()[-1]
        denoiser = Denoiser(network, recipe.loop.deepest)
        to_device(example, device).loss(denoiser, denoiser).total.backward()
        network.zero_grad()
        _muon = torch.empty(muon_bytes(plan, ranks.world), dtype=torch.uint8, device=device)

    def limit(share: float) -> None:
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(share, device)

    def fits(layout: StepLayout) -> bool:
        limit(1 - GPU_RESERVE)
        try:
            attempt(layout)
            outcome = True
        except torch.OutOfMemoryError:
            outcome = False
        limit(1.0)
        return outcome

    return fits
