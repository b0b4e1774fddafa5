"""Check the environment, data and output folder of a run before it waits in a queue."""

import argparse

from data_pipeline.console import USER_ERROR
from pretrain.cli.plan import add_gpus_flag
from pretrain.cli.run_flags import add_run_flags, run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser, ds_config="auto")
    add_gpus_flag(parser)


def run(options: argparse.Namespace) -> int:
    from pretrain.recipe.resolve import resolve, run_folder
    from pretrain.training.tools.preflight import preflight

    folder = run_folder(run_flags(options), options.gpus)
    recipe, deepspeed = resolve(run_flags(options), options.gpus)
    status = 0
    for finding in preflight(recipe, deepspeed, folder, options.gpus or recipe.engine.gpus):
        print(f"{finding.level:<5}{finding.subject:<11}{finding.text}", flush=True)
        if finding.level == "FAIL":
            status = USER_ERROR
    return status
