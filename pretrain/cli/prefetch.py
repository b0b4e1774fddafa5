"""Get all that some evaluation tasks need from the network, for nodes that have none."""

import argparse

from data_pipeline.errors import UserError
from pretrain.cli.eval import add_source_flags, check_flags, task_name, task_options


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tasks", nargs="+", type=task_name, metavar="TASK")
    add("--tokenizer", required=True, metavar="NAME_OR_PATH", help="the model's, or its run")
    add_source_flags(parser)


def run(options: argparse.Namespace) -> None:
    from pretrain.evaluation.running import prefetch_task

    check_flags(options, add_source_flags)
    errors = []
    for name in dict.fromkeys(options.tasks):
        try:
            for line in prefetch_task(name, task_options(options), options.tokenizer):
                print(f"{name}: {line}", flush=True)
        except UserError as error:
            errors.append(f"{name}: {error}")
    if errors:
        raise UserError("\n  ".join(errors))
