"""Train several recipes on one budget, data order and seed, and report the result."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.errors import UserError
from pretrain.cli import eval
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.formats.run_folder import default_name, default_out
from pretrain.training.job import training_job
from pretrain.training.launching.launch import Place
from pretrain.training.launching.stopping import STOPPED, StopRequest

if TYPE_CHECKING:
    from pretrain.experiments.comparison import Entry

DEFAULT_RECIPES = ("mdlm", "loopmdm", "mcdlm", "ar")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--recipes",
        nargs="+",
        default=DEFAULT_RECIPES,
        metavar="NAME_OR_FILE",
        help=f"default: {' '.join(DEFAULT_RECIPES)}",
    )
    add_run_flags(parser, recipe=False)


def run(options: argparse.Namespace) -> int:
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
    from pretrain.formats.model_folder import find_model

    def evaluate(run: Path, line: str, data: Path | None) -> None:
        flags = eval.parse_line(run, line)
        flags.device = shared_device(entries)
        _, errors = eval.evaluate(flags, Place(), stop)
        if errors:
            raise UserError(errors)

    configs = {entry.folder: find_model(entry.folder.path)[1] for entry in entries}
    diffusion = {run: config for run, config in configs.items() if not config.network.causal}
    if not diffusion:
        return []
    judge = next((run.path.absolute() for run in configs if run not in diffusion), None)
    baseline = next((run for run in diffusion if run.path.name == "mdlm"), next(iter(configs)))
    cheapest_call = min(cost_of_call(config, config.loops) for config in diffusion.values())
    errors: list[str] = []
    for run, config in configs.items():
        lines = few_step_lines(
            config, cheapest_call=cheapest_call, judge=judge, is_baseline=run == baseline
        )
        errors += evaluate_run(run, lines, evaluate)
    return errors
