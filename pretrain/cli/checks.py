"""The commands that try out a setup, a method or a machine before a run."""

import argparse
import json
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data_pipeline.console import USER_ERROR, natural, positive
from data_pipeline.errors import UserError
from pretrain.cli.flags import add_gpus_flag, add_run_flags, run_flags
from pretrain.training.job import training_job


def add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, ds_config="auto")
    add_gpus_flag(parser)


def doctor_command(options: argparse.Namespace) -> int:
    """Check the environment, data and output folder of a run before it waits in a queue."""
    from pretrain.recipe.resolve import resolve, run_folder
    from pretrain.training.tools.preflight import preflight

    folder = run_folder(run_flags(options), options.gpus)
    recipe, deepspeed = resolve(run_flags(options), options.gpus)
    findings = preflight(recipe, deepspeed, folder, options.gpus or recipe.engine.gpus)
    return _print_findings(findings, subject_width=11)


def add_check_recipe_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="FILE", help="a recipe file, or a shipped recipe")
    add("--data", metavar="DIR", help="prepared data; default: the built-in corpus")


def check_recipe_command(options: argparse.Namespace) -> int:
    """Check that a method keeps the trainer's contract, on a very small network."""
    with training_job() as (place, _):
        from pretrain.training.tools.contract import check_recipe

        return _print_findings(check_recipe(options.recipe, options.data, place), subject_width=15)


def _print_findings(findings: Iterable[tuple[str, str, str]], subject_width: int) -> int:
    """Print each finding as it comes, and return the exit status."""
    status = 0
    for subject, level, text in findings:
        print(f"{level:<5}{subject:<{subject_width}}{text}", flush=True)
        if level == "FAIL":
            status = USER_ERROR
    return status


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    add = parser.add_argument
    add("--seconds", type=positive, default=20, metavar="N", help="of timed steps; default: 20")
    add(
        "--sample-steps", type=natural, default=8, metavar="T", help="default: 8; 0 samples nothing"
    )
    add("--no-save", action="store_true", help="do not time a checkpoint, on the disk of --out")
    add("--json", action="store_true", help="for `pretrain plan --bench FILE`, too")


def bench_command(options: argparse.Namespace) -> None:
    """Time the real training step, the sampler and a save on this machine. Needs no data."""
    with training_job() as (place, _):
        # With nothing to save, a signal need not wait for the end of a step.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        from pretrain.recipe.resolve import resolve
        from pretrain.training.autotune import advising_on_memory
        from pretrain.training.launching.process_group import process_group
        from pretrain.training.tools.bench import bench

        if options.no_save and options.out:
            raise UserError("--out is where a save is timed, so --no-save would ignore it")
        recipe, deepspeed = resolve(run_flags(options), place.world)
        with (
            process_group(place, recipe.engine.timeout_minutes, recipe.engine.device) as ranks,
            advising_on_memory(recipe),
        ):
            facts = bench(
                recipe,
                deepspeed,
                ranks,
                seconds=options.seconds,
                sample_steps=options.sample_steps,
                save_in=None if options.no_save else options.out or Path(),
            )
    if ranks.main:
        print(json.dumps(facts, indent=2) if options.json else _describe(facts))


def _describe(facts: dict[str, Any]) -> str:
    compiled = ", compiled" if facts["compiled"] else ""
    lines = [
        "{recipe} at {size}, {parameters:,} parameters, on {device}",
        "engine    ZeRO-{zero_stage} in {precision}, with {attention} attention" + compiled,
        "layout    {ranks} ranks x {accumulation} micro-batches x {micro_batch} rows",
        "step      {seconds_per_step:.3g} s, the mean of {timed_steps}, at {mean_loops:.1f} loops",
        "tokens    {tokens_per_second:,.0f} a second",
        "executed  {executed_flops_per_second:.3g} FLOP/s, {share_of_matmul_rate:.0%} of the "
        "{matmul_flops_per_second:.3g} that large matmuls reach here",
        "waiting   {share_waiting_for_data:.2%} of the time, for data",
        f"memory    {facts['peak_memory_bytes'] / 1e9:.2f} GB at the peak",
    ]
    if facts["micro_batch_by_loops"]:
        lines.append("rows      {micro_batch_by_loops} at once, with 1, 2, 3... loops")
    if facts["mfu"]:
        lines.append("MFU       {mfu:.1%}")
    if facts["muon"]:
        lines.append(
            "Muon      {muon[share_of_step]:.1%} of the step's time; it adds "
            "{muon[share_of_flops]:.1%} to the FLOPs, which the budget is not charged"
        )
    if facts["sampling"]:
        lines.append(
            "sampling  {sampling[seconds]:.3g} s for a row, in {sampling[network_calls]} calls"
        )
    if facts["save_seconds"] is not None:
        lines.append(
            "saving    {save_seconds:.3g} s taken from training, then "
            "{save_background_seconds:.3g} s in the background"
        )
    if facts["timed_accumulation"] < facts["accumulation"]:
        lines.append(
            "note      to fit --seconds, each step had {timed_accumulation} of its micro-batches, "
            "so the optimizer weighs more than in a run"
        )
    if facts["synthetic_rows"]:
        lines.append(
            "note      no --data, so the rows are synthetic, with {vocab:,} tokens (model.vocab)"
        )
    return "\n  ".join(lines).format(**facts)
