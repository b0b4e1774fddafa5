"""Check that a method keeps the trainer's contract, on a very small network."""

import argparse

from data_pipeline.console import USER_ERROR
from pretrain.training.job import training_job


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recipe", metavar="FILE", help="a recipe file, or a shipped recipe")
    add("--data", metavar="DIR", help="prepared data; default: the built-in corpus")


def run(options: argparse.Namespace) -> int:
    with training_job() as (place, _):
        from pretrain.training.tools.contract import check_recipe

        status = 0
        for finding in check_recipe(options.recipe, options.data, place):
            print(f"{finding.level:<5}{finding.subject:<15}{finding.text}", flush=True)
            if finding.level == "FAIL":
                status = USER_ERROR
    return status
