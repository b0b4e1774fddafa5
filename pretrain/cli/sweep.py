"""Price, submit, watch, fit or report a grid of runs."""

import argparse
import json
import logging
import os
import shlex
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.console import Parser
from data_pipeline.errors import UserError
from pretrain.cli import eval
from pretrain.cli.job import STOPPED, training_job
from pretrain.cli.plan import add_pricing_flags, flops_per_gpu_hour
from pretrain.cli.run_flags import default_out
from pretrain.training.launch import find_place

if TYPE_CHECKING:
    from pretrain.experiments.sweep import Point, Sweep

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["plan", "submit", "status", "fit", "report"])
    add("file", metavar="FILE", help="a sweep file, or the name of a shipped one")
    add("--data", action="append", default=[], metavar="DIR", help="replaces the file's data")
    add("--out", type=Path, metavar="DIR", help="replaces the file's out")
    add("--local", action="store_true", help="submit: train here, one point after another")
    add(
        "--sbatch", action="append", default=[], metavar="OPTION", help="submit: --sbatch=--qos=low"
    )
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="report: to evaluate on")
    add_pricing_flags(parser)
    add("--json", action="store_true", help="plan, status and fit")


def run(options: argparse.Namespace) -> int:
    if options.action == "submit":
        return _train_here(options) if options.local else _submit(options)
    if options.action == "report":
        return _report(options)
    content, text = {"plan": _plan, "status": _status, "fit": _fit}[options.action](options)
    print(json.dumps(content, indent=2) if options.json else text)
    return 0


def _read(options: argparse.Namespace) -> "Sweep":
    from pretrain.experiments.sweep import read_sweep

    sweep = read_sweep(
        options.file, default_out(""), options.out, options.data, os.environ.get("DLM_DATA")
    )
    # A mistake in an evaluation should show before the training, not after it.
    for line in {line for point in sweep.points for line in point.evaluations}:
        _evaluation(options, sweep.out, line)
    return sweep


def _evaluation(options: argparse.Namespace, run: Path, line: str) -> argparse.Namespace:
    parser = Parser(prog="pretrain eval", allow_abbrev=False)
    eval.add_flags(parser)
    try:
        return parser.parse_args([str(run.absolute()), *shlex.split(line)])
    except (UserError, ValueError) as error:
        raise UserError(f"{options.file}: eval = {line!r}: {error}") from None


def _report(options: argparse.Namespace) -> int:
    from filelock import FileLock

    from pretrain.experiments.evaluations import evaluate_due, moved_data
    from pretrain.report.writing import write_report

    if find_place().world > 1:
        # The ranks would each take a point, and then pool their rows as if of one model.
        raise UserError(
            "report runs on one rank; start it without a launcher, as often as you like"
        )
    sweep = _read(options)
    finished = [point for point in sweep.points if point.folder.finished]
    if left := len(sweep.points) - len(finished):
        logger.warning("%d unfinished points are left out; see `pretrain sweep status`", left)
    data = {point.name: moved_data(point) for point in finished if options.data}

    def evaluate(point: "Point", line: str) -> None:
        flags = _evaluation(options, point.folder.path, line)
        flags.data = flags.data or data.get(point.name)
        flags.device = flags.device if options.device == "auto" else options.device
        if eval.run(flags) == STOPPED:
            raise SystemExit(STOPPED)

    errors = evaluate_due(finished, evaluate)
    runs = [point.folder.path for point in finished]
    with FileLock(sweep.out / ".report.lock"):
        print(write_report(runs, sweep.out / "report", sweep.baseline))
    if errors:
        raise UserError("the report lacks these evaluations:\n  " + "\n  ".join(errors))
    return 0


def _plan(options: argparse.Namespace) -> tuple[Any, str]:
    from pretrain.experiments.submission import plan_points
    from pretrain.report.tables import text_table

    rate, points = flops_per_gpu_hour(options), list[dict[str, Any]]()
    for name, entry in plan_points(_read(options), needs_data=False):
        plan = entry.plan
        points.append(
            {
                "name": name,
                "parameters": plan.parameters,
                "steps": plan.last.number,
                "tokens": plan.tokens(plan.last.number),
                "flops": plan.flops_to_run,
                "gpus": plan.recipe.engine.gpus,
                "gpu_hours": plan.flops_to_run / rate,
            }
        )
    if plan.corpus is None:
        logger.info("no data, so the vocabulary is assumed to be %s", f"{plan.network.vocab:,}")
    flops = sum(point["flops"] for point in points)
    cells = "{name}|{parameters:,}|{steps:,}|{tokens:.3g}|{flops:.3g}|{gpus}|{gpu_hours:,.1f}"
    table = text_table(list(points[0]), [cells.format(**point).split("|") for point in points])
    total = (
        f"{len(points)} points, {flops:.3g} FLOPs, {flops / rate:,.1f} GPU-hours at an assumed "
        f"{options.utilisation:.0%} of {options.peak_flops:.3g} FLOP/s"
    )
    return {"points": points, "flops": flops, "gpu_hours": flops / rate}, f"{table}\n{total}"


def _status(options: argparse.Namespace) -> tuple[Any, str]:
    from pretrain.experiments.submission import statuses
    from pretrain.report.tables import text_table

    sweep = _read(options)
    status, points, rows = statuses(sweep), [], []
    for point in sweep.points:
        summary = point.folder.latest_summary()
        facts = {key: summary.get(key) for key in ("steps", "planned_steps", "val_nll", "error")}
        points.append({"name": point.name, "status": status[point.name], **facts})
        saved = "{steps:,}/{planned_steps:,}".format(**facts) if summary else ""
        nll = "" if facts["val_nll"] is None else f"{facts['val_nll']:.3f}"
        rows.append([point.name, status[point.name], saved, nll])
    errors = [f"{point['name']}: {point['error']}" for point in points if point["error"]]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(status.values()).items())
    table = text_table(["point", "status", "saved steps", "val NLL"], rows)
    return points, "\n".join([table, *errors, f"{counts}, in {sweep.out}"])


def _fit(options: argparse.Namespace) -> tuple[Any, str]:
    from pretrain.report.scaling import write_fit

    return write_fit(_read(options))


def _submit(options: argparse.Namespace) -> int:
    from pretrain.experiments.submission import snapshot_due_points, submit, submitting

    sweep = _read(options)
    with submitting(sweep):
        due = snapshot_due_points(sweep)
        for job, names in submit(sweep, due, options.sbatch):
            print(f"job {job}: {len(names)} points")
    print(
        f"{len(due)} of {len(sweep.points)} points submitted; the others are finished or under way"
    )
    return 0


def _train_here(options: argparse.Namespace) -> int:
    with training_job() as (place, stop):
        from pretrain.experiments.comparison import shared_device
        from pretrain.experiments.submission import snapshot_due_points, submitting
        from pretrain.training.lock import InUseError
        from pretrain.training.ranks import process_group
        from pretrain.training.start import train

        if place.world > 1:
            raise UserError("--local runs on one rank; start it without a launcher")
        sweep, failed, trained = _read(options), [], 0
        with submitting(sweep):
            due = snapshot_due_points(sweep, ranks=1)
        with process_group(place, timeout_minutes=20, choice=shared_device(due.values())) as ranks:
            for name, entry in due.items():
                # Several of these commands can share a sweep.
                if entry.folder.in_use or entry.folder.finished:
                    continue
                try:
                    if not train(entry.plan, entry.deepspeed, entry.folder, ranks, stop):
                        return STOPPED
                    trained += 1
                except InUseError:
                    continue
                except UserError as error:
                    logger.warning("%s failed: %s", name, error)
                    failed.append(name)
    if failed:
        raise UserError(
            f"{len(failed)} points failed, and the others are finished: {' '.join(failed)}"
        )
    print(f"{trained} of {len(sweep.points)} points trained; the others were finished or under way")
    return 0
