"""What fits on this job's devices: by trial on a GPU, and by estimate on a CPU."""

import gc

import torch

from pretrain.batches import RowSource
from pretrain.device import is_out_of_memory
from pretrain.network.inputs import to_device
from pretrain.objectives.interface import Denoiser
from pretrain.planning.memory import estimate_memory, update_bytes
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import (
    GPU_RESERVE,
    Fits,
    StepLayout,
    fits_by_estimate,
    usable_memory,
)
from pretrain.ranks import Ranks
from pretrain.training.step.accumulation import Accumulator
from pretrain.training.step.feed import Feed
from pretrain.training.step.learner import initial_network, precision_on
from pretrain.training.tuning.attention import FLEX, attention_backend


def fits_on_all(plan: Plan, rows: RowSource, ranks: Ranks, attention: str) -> Fits:
    """All ranks make the same calls, and hear whether a layout fits on every one of them."""
    if ranks.device.type == "cpu":
        # A process that tried too much would be killed, and get no error.
        fits = fits_by_estimate(plan, "cpu", usable_memory("cpu"))
    else:
        fits = fits_by_trial(plan, rows, ranks, attention)
    # No trial involves another rank, so running out of memory leaves none of them waiting.
    return lambda layout, loops: all(ranks.each(lambda: fits(layout, loops)))


def fits_by_trial(plan: Plan, rows: RowSource, ranks: Ranks, attention: str) -> Fits:
    """Runs a micro-batch, with ballast in place of the engine's state."""
    recipe = plan.recipe
    device = ranks.device

    def attempt(layout: StepLayout, loops: int) -> None:
        precision = precision_on(device, layout.deepspeed)
        sums_here = layout.deepspeed.sums_on_each_rank
        dtype = getattr(torch, precision)
        network = initial_network(plan, device).to(dtype)
        network.use_flex_attention = attention == FLEX
        if recipe.engine.activation_checkpointing:
            network.recompute_activations()
        parts = estimate_memory(plan, layout.deepspeed, layout.split, device.type)
        state = parts["optimizer"] + parts["averages"]
        if not sums_here:
            state += parts["weights"] + parts["gradients"] - dtype.itemsize * plan.parameters
        _ballast = torch.empty(state, dtype=torch.uint8, device=device)
        if sums_here:
            accumulator = Accumulator(network, shortcuts=True)
            accumulator.begin()
            network = accumulator.stand_in
        example = Feed(recipe, rows, layout.split, ranks.rank).rehearsal(loops)[-1]
        denoiser = Denoiser(network, loops)
        with attention_backend(attention):
            to_device(example, device).loss(denoiser, denoiser).total.backward()
        network.zero_grad()
        update = update_bytes(plan, layout.deepspeed, ranks.world, precision)
        _update = torch.empty(update, dtype=torch.uint8, device=device)

    def limit(share: float) -> None:
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(share, device)

    def fits(layout: StepLayout, loops: int) -> bool:
        limit(1 - GPU_RESERVE)
        try:
            attempt(layout, loops)
            outcome = True
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            outcome = False
        limit(1.0)
        return outcome

    return fits
