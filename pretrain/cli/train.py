"""The commands that train, and the one that tells Slurm whether to go on."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from pretrain.cli import eval
from pretrain.cli.flags import add_run_flags, run_flags
from pretrain.formats.run_folder import default_name, default_out
from pretrain.training.job import training_job
from pretrain.training.launching.launch import Place
from pretrain.training.launching.stopping import STOPPED, StopRequest, should_requeue

if TYPE_CHECKING:
    from pretrain.experiments.comparison import Entry

DEFAULT_RECIPES = ("mdlm", "loopmdm", "mcdlm", "ar")


def train_command(options: argparse.Namespace) -> int:
    """Train one run, or resume it: alone, or under deepspeed, torchrun or srun."""
    with training_job() as (place, stop):
        from pretrain.training.start import train_from_flags

        folder, is_finished = train_from_flags(run_flags(options), place, stop)
    if not is_finished:
        return STOPPED
    if place.rank == 0:
        summary = folder.summary()
        bound = " (a bound)" if summary["val_nll_is_bound"] else ""
        if summary["later_tokens_in_sight"]:
            bound = " (given the later turns)"
        if summary.get("overfit"):
            lowest = min(each["val_nll"] for each in summary["past_validations"])
            bound += f", overfit from a best of {lowest:.3f}"
        controls = f"unigram {summary['unigram_nll']:.3f}"
        if summary["bigram_nll"] is not None:
            controls += f", bigram {summary['bigram_nll']:.3f}"
        spent = f"{summary['steps']:,} steps and {summary['flops']:.4g} FLOPs"
        if inherited := summary["inherited_flops"]:
            spent += f", of which {inherited:.4g} went into the model that it started from"
        print(
            f"{folder.path}: validation NLL {summary['val_nll']:.3f}{bound}, {controls}, "
            f"after {spent}"
        )
    return 0


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=DEFAULT_RECIPES,
        metavar="NAME_OR_FILE",
        help=f"default: {' '.join(DEFAULT_RECIPES)}",
    )
    add_run_flags(parser, recipe=False)


def compare_command(options: argparse.Namespace) -> int:
    """Train several recipes on one budget, data order and seed, and report the result."""
    with training_job() as (place, stop):
        from pretrain.experiments.comparison import plan_comparison, shared_device
        from pretrain.training.launching.process_group import process_group
        from pretrain.training.start import train

        flags = [run_flags(options, recipe) for recipe in options.recipes]
        name = default_name("compare", options.size or "tiny", options.preset or "paper")
        out = options.out or default_out(name)
        entries = plan_comparison(flags, out, place.world)
        timeout = entries[0].plan.recipe.engine.timeout_minutes
        with process_group(place, timeout, shared_device(entries)) as ranks:
            for entry in entries:
                if not train(entry.plan, entry.deepspeed, entry.folder, ranks, stop):
                    return STOPPED
        if not ranks.main:
            return 0
        from pretrain.evaluation.workers import Stopped
        from pretrain.report.page import write_report

        try:
            errors = _measure_few_steps(entries, stop)
        except Stopped:
            return STOPPED
    runs = [entry.folder.path for entry in entries]
    print(write_report(runs, out / "report", device=str(ranks.device)))
    if errors:
        raise UserError("the report lacks these evaluations:\n  " + "\n  ".join(errors))
    return 0


def _measure_few_steps(entries: Sequence["Entry"], stop: StopRequest) -> list[str]:
    """Evaluate in this process alone, with any `ar` run as the judge, and return what failed."""
    from pretrain.evaluation.few_step import cost_of_call, few_step_lines
    from pretrain.experiments.comparison import shared_device
    from pretrain.experiments.sweep_evaluations import evaluate_run
    from pretrain.formats.model_folder import ModelConfig, find_model
    from pretrain.network.config import CAUSAL

    def code_of(config: ModelConfig) -> list[str]:
        return [config.objective["kind"], *config.needed_code]

    named = {entry.folder.path: code_of(entry.plan.model_config()) for entry in entries}

    def evaluate(run: Path, line: str) -> None:
        flags = eval.parse_line(run, line)
        flags.device = shared_device(entries)
        # The user's own recipes have named this code.
        flags.trust_code = named[run] == code_of(find_model(run)[1])
        _, errors = eval.evaluate(flags, Place(), stop)
        if errors:
            raise UserError(errors)

    configs = {entry.folder: find_model(entry.folder.path)[1] for entry in entries}
    diffusion = {run: config for run, config in configs.items() if not config.network.causal}
    if not any(each.network.pattern != CAUSAL for each in configs.values()):
        return []
    judges = [run for run, config in configs.items() if config.network.pattern == CAUSAL]
    judge = judges[0].path.absolute() if judges else None
    baseline = next((run for run in diffusion if run.path.name == "mdlm"), next(iter(configs)))
    cheapest_call = min(
        cost_of_call(config, config.loops) for config in (diffusion or configs).values()
    )
    errors: list[str] = []
    for entry, (run, config) in zip(entries, configs.items(), strict=True):
        noise = entry.plan.recipe.objective.noise_kind
        lines = few_step_lines(
            config, noise, cheapest_call=cheapest_call, judge=judge, is_baseline=run == baseline
        )
        errors += evaluate_run(run, lines, evaluate)
    return errors


def add_should_requeue_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--status", type=int, required=True, help="the training's exit status")
    add_run_flags(parser)


def should_requeue_command(options: argparse.Namespace) -> int:
    """Tell the Slurm templates whether to requeue the job, by exiting with 0."""
    from pretrain.recipe.resolve import run_folder

    folder = run_folder(run_flags(options), ranks=int(os.environ.get("SLURM_NTASKS", 1)))
    job = os.environ.get("SLURM_JOB_ID", "")
    return 0 if should_requeue(folder, job, options.status) else 1
