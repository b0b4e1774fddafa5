"""Train one run, or resume it: alone, or under deepspeed, torchrun or srun."""

import argparse

from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.training.job import training_job
from pretrain.training.launching.stopping import STOPPED

add_flags = add_run_flags


def run(options: argparse.Namespace) -> int:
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
