"""Train one run, or resume it: alone, or under deepspeed, torchrun or srun."""

import argparse

from pretrain.cli.job import training_job
from pretrain.cli.run_flags import add_run_flags, run_flags, run_folder
from pretrain.training.launching.stopping import STOPPED

add_flags = add_run_flags


def run(options: argparse.Namespace) -> int:
    with training_job() as (place, stop):
        from pretrain.planning.plan import make_plan
        from pretrain.recipe.deepspeed_config import split_batch
        from pretrain.recipe.resolve import resolve
        from pretrain.training.launching.process_group import process_group
        from pretrain.training.start import train

        folder = run_folder(options, place.world)
        recipe, deepspeed = resolve(run_flags(options), place.world)
        split_batch(recipe, place.world)
        plan = make_plan(recipe, folder)
        with process_group(place, recipe.engine.timeout_minutes, recipe.engine.device) as ranks:
            if not train(plan, deepspeed, folder, ranks, stop):
                return STOPPED
    if ranks.main:
        summary = folder.summary()
        bound = " (a bound)" if summary["val_nll_is_bound"] else ""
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
