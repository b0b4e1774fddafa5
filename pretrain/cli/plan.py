"""Show what a run would cost. Needs no data, GPU or network."""

import argparse
import json
import logging
import math
from pathlib import Path
from typing import Any

from data_pipeline.console import positive
from data_pipeline.errors import UserError
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.hardware import H100_PEAK, USUAL_BANDWIDTH, USUAL_GPU_BYTES

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    add_gpus_flag(parser)
    add_pricing_flags(parser)
    parser.add_argument(
        "--bench",
        type=Path,
        metavar="FILE",
        help="price at the rate in a saved `pretrain bench --json`",
    )
    parser.add_argument(
        "--gpu-memory",
        type=above_zero,
        default=USUAL_GPU_BYTES / 1e9,
        metavar="GB",
        help="of one GPU; default: %(default)g",
    )
    parser.add_argument(
        "--bandwidth",
        type=above_zero,
        default=USUAL_BANDWIDTH,
        metavar="GB/S",
        help="at which one rank sends; default: %(default)g",
    )
    parser.add_argument("--json", action="store_true")


def above_zero(text: str) -> float:
    if not 1e-6 <= float(text) <= 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number between 1e-6 and 1e12")
    return float(text)


def add_gpus_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=positive, metavar="N", help="default: engine.gpus")


def add_pricing_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--utilisation", "--utilization", type=float, default=0.4, metavar="X", help="default: 0.4")
    add("--peak-flops", type=float, default=H100_PEAK, metavar="N", help="of a GPU; default: H100")


def flops_per_gpu_hour(options: argparse.Namespace) -> float:
    if not (0 < options.utilisation <= 1 and 0 < options.peak_flops < float("inf")):
        raise UserError("--utilisation must lie in (0, 1], and --peak-flops above 0")
    return float(3600 * options.utilisation * options.peak_flops)


def run(options: argparse.Namespace) -> None:
    from pretrain.recipe.memory import estimate_memory
    from pretrain.recipe.plan import make_plan
    from pretrain.recipe.pricing import read_measurement, warn_of_differences
    from pretrain.recipe.resolve import resolve
    from pretrain.recipe.step_layout import expected_layout, usable_memory
    from pretrain.recipe.traffic import bytes_per_step

    recipe, deepspeed = resolve(run_flags(options), options.gpus)
    plan = make_plan(recipe, needs_data=False)
    # A batch too small for the size's usual GPUs is still worth pricing.
    rows_to_share = (
        recipe.batch.size // (recipe.batch.micro or 1) // (recipe.batch.accumulation or 1)
    )
    ranks = options.gpus or math.gcd(recipe.engine.gpus, rows_to_share)
    measured = read_measurement(options.bench, plan) if options.bench else None
    on_cpu = recipe.engine.device == "cpu" or (measured and measured.device_type == "cpu")
    device_type = "cpu" if on_cpu else "cuda"
    room = usable_memory(device_type, gpu_bytes=options.gpu_memory * 1e9)
    layout = expected_layout(plan, deepspeed, ranks, device_type, room)
    deepspeed, split = layout
    if measured:
        warn_of_differences(options.bench, measured, plan, layout)
    if plan.corpus is None:
        logger.info(
            "no --data, so the vocabulary is assumed to be %s (model.vocab)",
            f"{plan.network.vocab:,}",
        )
    last = plan.last
    memory = estimate_memory(plan, deepspeed, split, device_type)
    sent = bytes_per_step(plan, layout, device_type)
    rate = (
        3600 * measured.flops_per_second / measured.ranks
        if measured
        else flops_per_gpu_hour(options)
    )
    facts = {
        "recipe": recipe.name,
        "size": recipe.size,
        "vocab": plan.network.vocab,
        "vocab_assumed": plan.corpus is None,
        "parameters": plan.parameters,
        "steps": last.number,
        "tokens": plan.tokens(last.number),
        "epochs": max(plan.epochs, default=None),
        "flops": last.flops,
        "inherited_flops": plan.inherited_flops,
        "budget_flops": plan.budget_flops,
        "convention": recipe.budget.convention,
        "flops_per_token": (last.flops - plan.inherited_flops) // plan.tokens(last.number),
        "gpu_hours": plan.flops_to_run / rate,
        "measured_on": measured.device if measured else None,
        "utilisation": None if measured else options.utilisation,
        "peak_flops": None if measured else options.peak_flops,
        "gpus": split.ranks,
        "micro_batch": split.micro,
        "accumulation": split.accumulation,
        "zero_stage": deepspeed.stage,
        "device_type": device_type,
        "precision": deepspeed.precision(bf16_device=not on_cpu),
        "communication_bytes_per_step": sent,
        "bandwidth_bytes_per_second": options.bandwidth * 1e9,
        "communication_seconds_per_step": sent / (options.bandwidth * 1e9),
        "memory_bytes": sum(memory.values()),
        "memory_bytes_by_purpose": memory,
    }
    print(json.dumps(facts, indent=2) if options.json else _describe(facts))


def _describe(facts: dict[str, Any]) -> str:
    epochs = "unknown without --data" if facts["epochs"] is None else f"{facts['epochs']:,.2f}"
    inherited = f", {facts['inherited_flops']:.6g} of them the initial model's" * bool(
        facts["inherited_flops"]
    )
    parts = ", ".join(f"{k} {v / 1e9:.1f}" for k, v in facts["memory_bytes_by_purpose"].items())
    rate = (
        "the rate measured on {measured_on}"
        if facts["measured_on"]
        else "an assumed {utilisation:.0%} of {peak_flops:.3g} FLOP/s"
    )
    on_gpu = facts["device_type"] == "cuda"
    # Without a measurement, the hours are those of an assumed GPU, wherever the run goes.
    hours = "rank-hours" if facts["measured_on"] and not on_gpu else "GPU-hours"
    return """\
{recipe} at {size}
  parameters  {parameters:,} (vocabulary {vocab:,})
  steps       {steps:,}
  tokens      {tokens:,}
  epochs      {epochs_text}
  FLOPs       {flops:.6g} of a budget of {budget_flops:.6g} ({convention}){inherited}
  a token     {flops_per_token:,} FLOPs to train on
  {hours:<12}{gpu_hours:,.4g} at {rate}
  layout      {gpus} {unit}s x {accumulation} micro-batches x {micro_batch} rows, ZeRO-{zero_stage}
  memory      about {gigabytes:.1f} GB a {unit}: {parts}
  traffic     {sent:.3g} GB sent by a {unit} in a step: {communication_seconds_per_step:.3g} s \
at {bandwidth:g} GB/s\
""".format(
        hours=hours,
        unit="GPU" if on_gpu else "rank",
        sent=facts["communication_bytes_per_step"] / 1e9,
        bandwidth=facts["bandwidth_bytes_per_second"] / 1e9,
        epochs_text=epochs,
        inherited=inherited,
        gigabytes=facts["memory_bytes"] / 1e9,
        parts=parts,
        rate=rate.format(**facts),
        **facts,
    )
