"""Answer three questions on a CPU in minutes: which method, which sampler, and what loops do."""

import argparse
import logging
from functools import partial
from pathlib import Path

from data_pipeline.console import Parser, cores
from data_pipeline.errors import UserError
from pretrain.cli import sweep
from pretrain.cli.flags import add_set_flag
from pretrain.formats.run_folder import default_out
from pretrain.training.launching.process_pool import Work, at_once

logger = logging.getLogger(__name__)

# Each needs about 1 GB of memory.
_MOST_JOBS = 4


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/demo")
    add_set_flag(parser, "for every run")


def run(options: argparse.Namespace) -> int:
    from data_pipeline.builtin import builtin_chains, small_builtin_corpus

    out = options.out or default_out("demo")
    parser = Parser()
    sweep.add_flags(parser)
    assignments = ["engine.device=cpu", *options.assignments]
    shared = [f"--out={out}", "--device=cpu", *(f"--set={each}" for each in assignments)]
    studies = [
        parser.parse_args(["submit", name, f"--data={data}", *shared])
        for name, data in (
            ("demo-text", small_builtin_corpus()),
            ("study-chains", builtin_chains()),
        )
    ]
    logger.info("training and evaluating in %s; two cores take up to ten minutes", out)
    works: list[Work] = [partial(sweep.train_here, study) for study in studies]
    works += [partial(sweep.evaluate_finished, study) for study in studies]
    if status := at_once(works, jobs=min(cores(), _MOST_JOBS)):
        return status

    from pretrain.report.demo_answers import demo_answers
    from pretrain.report.page import PAGE, write_report

    # A process may have gone on to evaluate while another still trained.
    for study in studies:
        if errors := sweep.evaluate_quietly(study):
            raise UserError("\n  ".join(["these evaluations failed:", *errors]))
    text, chains = map(sweep.read, studies)
    text_runs = [point.folder.path for point in text.points]
    chains_runs = [point.folder.path for point in chains.points]
    write_report(
        [*text_runs, *chains_runs],
        out / "report",
        baseline=chains.file.baseline,
        samples=8,
        device="cpu",
    )
    print(f"\n{demo_answers(text_runs, chains_runs)}\n\nThe report is {out / 'report' / PAGE}")
    return 0
