"""What a run chooses for its devices: its ZeRO stage, its micro-batch and its attention kernel.

It keeps them when it resumes on the same devices. They change rounding and dropout, so choosing
anew would break a bit-identical resumption.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from data_pipeline.errors import UserError
from pretrain.data.batches import RowSource
from pretrain.device import device_name, is_out_of_memory
from pretrain.formats.checkpoint import Choices
from pretrain.network.inputs import to_device
from pretrain.objectives.interface import Denoiser
from pretrain.planning.memory import estimate_memory, update_bytes
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import (
    GPU_RESERVE,
    Fits,
    StepLayout,
    best_layout,
    fits_by_estimate,
    micro_batch_by_loops,
    usable_memory,
)
from pretrain.ranks import Ranks
from pretrain.recipe.deepspeed_config import BatchSplit, DeepSpeedFile, batch_splits
from pretrain.recipe.schema import Recipe
from pretrain.training.step.accumulation import Accumulator
from pretrain.training.step.attention import FLEX, attention_backend, choose_attention
from pretrain.training.step.feed import Feed
from pretrain.training.step.learner import initial_network, precision_on


class Tuning(NamedTuple):
    layout: StepLayout
    choices: Choices


def tune(
    plan: Plan,
    deepspeed: DeepSpeedFile,
    rows: RowSource,
    ranks: Ranks,
    earlier: Choices | None,
) -> Tuning:
    """Choose on all ranks together. What the user has fixed is never searched."""
    recipe = plan.recipe
    conditions = _conditions(plan, deepspeed, ranks)
    if earlier is not None and earlier.conditions == conditions:
        return Tuning(_layout_of(earlier, deepspeed, recipe, ranks), earlier)

    dtype = getattr(torch, precision_on(ranks.device, deepspeed))
    attention = choose_attention(plan, dtype, ranks)
    splits = batch_splits(recipe, ranks.world, ranks.device.type)
    fits = fits_on_all(plan, rows, ranks, attention)
    layout = best_layout(recipe, deepspeed, splits, fits)
    choices = Choices(
        conditions=conditions,
        zero_stage=layout.deepspeed.stage,
        micro_batch=layout.split.micro,
        attention=attention,
        reduces_once=layout.deepspeed.reduces_once,
        micro_batch_by_loops=micro_batch_by_loops(layout, splits, fits, recipe.loop),
    )
    return Tuning(layout, choices)


def _layout_of(
    choices: Choices, deepspeed: DeepSpeedFile, recipe: Recipe, ranks: Ranks
) -> StepLayout:
    split = BatchSplit(
        ranks=ranks.world,
        accumulation=recipe.batch.size // (ranks.world * choices.micro_batch),
        micro=choices.micro_batch,
    )
    variant = deepspeed.at_stage(choices.zero_stage)
    return StepLayout(replace(variant, reduces_once=choices.reduces_once), split)


def _conditions(plan: Plan, deepspeed: DeepSpeedFile, ranks: Ranks) -> dict[str, Any]:
    """Collect all that changes what fits, or what is fastest."""
    recipe = plan.recipe
    device = ranks.device
    names = ranks.each(lambda: device_name(device) if device.type == "cuda" else "cpu")
    conditions = {
        "ranks": ranks.world,
        "devices": sorted(set(names)),
        "precision": precision_on(device, deepspeed),
        "stages": list(deepspeed.stages),
        "batch": recipe.batch.model_dump(),
        "attention": recipe.engine.attention,
        "activation_checkpointing": recipe.engine.activation_checkpointing,
        "deterministic": recipe.deterministic,
    }
    if recipe.engine.reduce_once is not None:
        conditions["reduce_once"] = recipe.engine.reduce_once
    return conditions


def fits_on_all(plan: Plan, rows: RowSource, ranks: Ranks, attention: str) -> Fits:
    """Judge by trial on a GPU and by estimate on a CPU. A layout must fit on every rank."""
    if ranks.device.type == "cpu":
        # A process that tried too much would be killed, and get no error.
        fits = fits_by_estimate(plan, "cpu", usable_memory("cpu"))
    else:
        fits = fits_by_trial(plan, rows, ranks, attention)
    # No trial involves another rank, so running out of memory leaves none of them waiting.
    return lambda layout, loops: all(ranks.each(lambda: fits(layout, loops)))


def fits_by_trial(plan: Plan, rows: RowSource, ranks: Ranks, attention: str) -> Fits:
    """Try a micro-batch, with ballast in place of the engine's state."""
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
            network = accumulator.working_copy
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


class NothingFitsError(UserError):
    """A step has run out of memory, and would do so again."""


@contextmanager
def advising_on_memory(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise NothingFitsError(
            f"out of memory, with up to {recipe.loop.deepest} loops. Try in turn: a smaller "
            "--set batch.micro=N, --set engine.activation_checkpointing=true, --ds_config zero3, "
            "more GPUs. None of these changes what is learned, so the run can resume with them"
        ) from None
