"""The commands that show runs, and only read them."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

from data_pipeline.console import duration
from pretrain.cli.flags import add_samples_flag


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="run folders, or folders that hold them")
    add("--out", type=Path, required=True, metavar="DIR")
    add("--baseline", metavar="NAME", help="default: mdlm, or else the first")
    add_samples_flag(parser)
    add("--rank-together", action="store_true", help="even runs that differ in budget or data")


def report_command(options: argparse.Namespace) -> None:
    """Write one HTML page on runs, finished or not, with its tables and plots also as files."""
    from pretrain.report.page import write_report

    text = write_report(
        options.runs,
        options.out,
        baseline=options.baseline,
        samples=options.samples,
        together=options.rank_together,
    )
    print(text)


def add_status_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run, or a folder of runs")
    add("--json", action="store_true")


def status_command(options: argparse.Namespace) -> None:
    """Show where each run is, whether it is alive and healthy, and when it should end."""
    from pretrain.experiments.run_status import runs_in, status_of

    statuses = [status_of(each) for each in runs_in(options.runs)]
    if options.json:
        print(json.dumps(statuses, indent=2))
        return
    from pretrain.report.tables import Table

    problems = [f"{each['run']}: {problem}" for each in statuses for problem in each["problems"]]
    print(Table("", "", list(map(_cells, statuses)), problems).text())


def _cells(status: dict[str, Any]) -> dict[str, Any]:
    def shown(key: str, form: str) -> str:
        return "" if status[key] is None else format(status[key], form)

    ends = ""
    if status["ends"] is not None:
        clock = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(status["ends"]))
        left = status["ends"] - time.time()
        ends = f"{clock}, in {duration(left)}" if left >= 0 else f"{clock}, overdue"
    return {
        "run": status["run"],
        "state": status["state"],
        "healthy": "yes" if status["healthy"] else "NO",
        "step": f"{shown('step', ',')}/{shown('planned_steps', ',')}".strip("/"),
        "saved": shown("saved_step", ","),
        "loss": shown("loss", ".3f"),
        "grad norm": shown("grad_norm", ".3g"),
        "val NLL": shown("val_nll", ".3f"),
        "skipped": shown("skipped_steps", ","),
        "tokens/s": shown("tokens_per_second", ",.0f"),
        "ends": ends,
    }
