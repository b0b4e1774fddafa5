"""Train one run, or resume it: alone, or under deepspeed, torchrun or srun."""

import argparse

from pretrain.cli.job import STOPPED, training_job
from pretrain.cli.run_flags import add_run_flags, run_flags, run_folder


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)


def run(options: argparse.Namespace) -> int:
    with training_job() as (place, stop):
        from pretrain.planning.plan import make_plan
        from pretrain.recipe.deepspeed_config import split_batch
        from pretrain.recipe.resolve import resolve
        from pretrain.training.ranks import process_group
        from pretrain.training.start import train

        recipe, deepspeed = resolve(run_flags(options), place.world)
        split_batch(recipe, place.world)
        plan = make_plan(recipe)
        folder = run_folder(options, recipe)
        with process_group(place, recipe.engine.timeout_minutes, recipe.engine.device) as ranks:
            if not train(plan, deepspeed, folder, ranks, stop):
                return STOPPED
    if ranks.main:
        summary = folder.summary()
        bound = " (a bound)" if summary["val_nll_is_bound"] else ""
        print(
            f"{folder.path}: validation NLL {summary['val_nll']:.3f}{bound}, unigram "
            f"{summary['unigram_nll']:.3f}, after {summary['steps']:,} steps and "
            f"{summary['flops']:.4g} FLOPs"
        )
    return 0
