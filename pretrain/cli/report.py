"""Write one HTML page on runs, finished or not, with its tables and plots also as files."""

import argparse
from pathlib import Path

from data_pipeline.console import at_most, natural
from pretrain.sampling.limits import MOST_REPORT_SAMPLES


def add_samples_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--samples",
        type=at_most(MOST_REPORT_SAMPLES, natural),
        default=16,
        metavar="N",
        help="for the report, from each method; 0 skips them (default: %(default)s)",
    )


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="run folders, or folders that hold them")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--baseline", metavar="NAME", help="default: mdlm, or else the first")
    add_samples_flag(parser)
    add("--rank-together", action="store_true", help="even runs that differ in budget or data")


def run(options: argparse.Namespace) -> None:
    from pretrain.report.page import write_report

    text = write_report(
        options.runs,
        options.out,
        baseline=options.baseline,
        samples=options.samples,
        together=options.rank_together,
    )
    print(text)
