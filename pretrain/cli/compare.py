"""Train several recipes on one budget, data order and seed, and report the result."""

import argparse

from pretrain.cli.job import training_job
from pretrain.cli.run_flags import add_run_flags, default_name, default_out, run_flags
from pretrain.training.launching.stopping import STOPPED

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
    if ranks.main:
        from pretrain.report.page import write_report

        print(write_report([entry.folder.path for entry in entries], out / "report"))
    return 0
