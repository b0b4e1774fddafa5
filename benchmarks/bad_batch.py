"""What one bad batch costs a run, with and without `optimizer.skip_spikes`.

Usage: python benchmarks/bad_batch.py --recipe mdlm --preset tuned [RUN FLAGS]

Halfway through the run, every token of one batch is replaced by the vocabulary's last text token.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

from pretrain.batches import Batch, Rows
from pretrain.cli.main import main as pretrain
from pretrain.cli.run_flags import add_run_flags, run_flags
from pretrain.draws import Ints
from pretrain.formats.run_folder import RunFolder
from pretrain.planning.plan import Plan, make_plan
from pretrain.recipe.resolve import resolve


def spoiled_rows(plan: Plan, usual: Rows) -> Rows:
    read = usual.read
    token = plan.network.vocab - 1 - (plan.network.mask_id == plan.network.vocab - 1)

    def spoiled(numbers: Ints) -> Batch:
        batch = read(numbers)
        is_bad = numbers // plan.recipe.batch.size == plan.last.number // 2
        return replace(batch, x0=np.where(is_bad[:, None] & batch.text, token, batch.x0))

    patch.object(usual, "read", spoiled).start()
    return usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_run_flags(parser)
    # A mistake in the flags shows before any training.
    make_plan(resolve(run_flags(parser.parse_args()))[0])
    clean_rows = Plan.training_rows
    cases = {
        "clean": (clean_rows, "true"),
        "bad batch, spikes skipped": (lambda plan: spoiled_rows(plan, clean_rows(plan)), "true"),
        "bad batch, not skipped": (lambda plan: spoiled_rows(plan, clean_rows(plan)), "false"),
    }
    for name, (rows, skips) in cases.items():
        with TemporaryDirectory() as out, patch.object(Plan, "training_rows", rows):
            flags = [*sys.argv[1:], "--set", f"optimizer.skip_spikes={skips}", "--out", out]
            if status := pretrain(["train", *flags]):
                sys.exit(status)
            summary = RunFolder(Path(out)).summary()
        print(f"{name:26} NLL {summary['val_nll']:.4f}, {summary['skipped_steps']} steps skipped")


if __name__ == "__main__":
    main()
