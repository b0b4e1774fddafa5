"""For the Slurm templates: exit with 0 to requeue the job, or with 3 to start again at once."""

import argparse
import os

from pretrain.cli.run_flags import add_run_flags, run_folder

START_AGAIN = 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--status", type=int, required=True, help="the training's exit status")
    add_run_flags(parser)


def run(options: argparse.Namespace) -> int:
    from pretrain.training.launching.requeue import should_requeue, should_start_again

    folder = run_folder(options, ranks=int(os.environ.get("SLURM_NTASKS", 1)))
    if should_start_again(folder, options.status):
        return START_AGAIN
    job = os.environ.get("SLURM_JOB_ID", "")
    return 0 if should_requeue(folder, job, options.status) else 1
