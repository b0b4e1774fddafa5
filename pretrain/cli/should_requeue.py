"""Tell the Slurm templates whether to requeue the job, by exiting with 0."""

import argparse
import os

from pretrain.cli.run_flags import add_run_flags, run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--status", type=int, required=True, help="the training's exit status")
    add_run_flags(parser)


def run(options: argparse.Namespace) -> int:
    from pretrain.recipe.resolve import run_folder
    from pretrain.training.launching.stopping import should_requeue

    folder = run_folder(run_flags(options), ranks=int(os.environ.get("SLURM_NTASKS", 1)))
    job = os.environ.get("SLURM_JOB_ID", "")
    return 0 if should_requeue(folder, job, options.status) else 1
