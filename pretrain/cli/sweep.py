"""Price, submit, watch, fit or report a grid of runs."""

import argparse
import io
import json
import logging
import os
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.console import at_most, positive
from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.stored import fingerprint
from pretrain.cli import eval
from pretrain.cli.flags import (
    add_pricing_flags,
    add_samples_flag,
    add_set_flag,
    between,
    given_flags,
    refuse_unused,
)
from pretrain.formats.run_folder import default_out
from pretrain.planning.assumptions import Assumptions
from pretrain.recipe.precedence import copy_shipped_files
from pretrain.training.job import training_job
from pretrain.training.launching.launch import find_place
from pretrain.training.launching.process_pool import at_once
from pretrain.training.launching.stopping import STOPPED

if TYPE_CHECKING:
    from pretrain.experiments.sweep import Sweep

logger = logging.getLogger(__name__)

# These say which runs the sweep is made of.
_FLAGS_OF_ALL = ("data", "out", "assignments", "only")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", choices=["plan", "submit", "status", "fit", "report"])
    add("file", metavar="FILE", help="a sweep file, or the name of a shipped one")
    add("--data", action="append", default=[], metavar="DIR", help="replaces the file's data")
    add("--out", type=Path, metavar="DIR", help="replaces the file's out")
    add_set_flag(parser, "for every point, in place of the file's value")
    add(
        "--only",
        action="append",
        default=[],
        metavar="PART",
        help="the points with this in their name, such as corpus=lm1b or mdlm,seed=0; repeatable",
    )
    add(
        "--eval-flags",
        default="",
        metavar="FLAGS",
        help="report: added to every eval line, as in --eval-flags='--count 8'",
    )
    add("--local", action="store_true", help="submit: train here, one point after another")
    add(
        "--jobs",
        type=at_most(256, positive),
        default=1,
        metavar="N",
        help="submit --local and report: points at once, each in a process of its own",
    )
    add(
        "--sbatch", action="append", default=[], metavar="OPTION", help="submit: --sbatch=--qos=low"
    )
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="report: to evaluate and sample on",
    )
    add_samples_flag(parser)
    add(
        "--target-flops",
        type=between(1, 1e30),
        default=1e21,
        metavar="C",
        help="fit: the budget of the job to size; default: %(default)g, that of the 1b templates",
    )
    add_pricing_flags(parser)
    add("--json", action="store_true", help="plan, status and fit")


def run(options: argparse.Namespace) -> int | None:
    # Submitting checks the eval lines, so that a mistake in one shows before the training.
    actions = {
        "plan": (_plan, ["utilisation", "peak_flops", "json"]),
        "submit": (_submit, ["sbatch", "eval_flags"]),
        "submit --local": (_submit_here, ["local", "jobs", "eval_flags"]),
        "status": (_status, ["json"]),
        "fit": (_fit, ["target_flops", "json"]),
        "report": (_report, ["eval_flags", "jobs", "device", "samples"]),
    }
    name = "submit --local" if options.action == "submit" and options.local else options.action
    action, own_flags = actions[name]
    given = given_flags(options, add_flags)
    refuse_unused(given, used=[*_FLAGS_OF_ALL, *own_flags], user=f"sweep {name}")
    return action(options)


def read(options: argparse.Namespace) -> "Sweep":
    from pretrain.experiments.sweep import read_sweep

    sweep = read_sweep(
        options.file,
        runs=default_out(""),
        out=options.out,
        data=options.data,
        assignments=options.assignments,
        only=options.only,
        eval_flags=options.eval_flags,
        site_data=os.environ.get("DLM_DATA"),
    )
    # A mistake in an evaluation should show before the training, not after it.
    tasks = []
    for line in sorted({line for point in sweep.points for line in point.evaluations}):
        own = line.removesuffix(options.eval_flags.strip())
        try:
            tasks += eval.parse_line(sweep.out, line).tasks
            eval.check_flags(eval.parse_line(sweep.out, own))
        except (UserError, ValueError) as error:
            raise UserError(f"{options.file}: eval = {line!r}: {error}") from None
    # --eval-flags go to every line, and --only may have left out those that read them.
    if options.eval_flags.strip() and not options.only:
        if not tasks:
            raise UserError(f"{options.file} has no eval line, so it would ignore --eval-flags")
        eval.check_flags(eval.parse_line(sweep.out, f"{' '.join(tasks)} {options.eval_flags}"))
    return sweep


def _show(options: argparse.Namespace, content: Any, text: str) -> None:
    print(json.dumps(content, indent=2) if options.json else text)


def _plan(options: argparse.Namespace) -> None:
    from pretrain.experiments.sweep_plans import sweep_costs
    from pretrain.report.tables import Table

    assumed = Assumptions(peak_flops=options.peak_flops, utilisation=options.utilisation)
    costs = sweep_costs(read(options), assumed)
    rows = costs["points"]
    total = (
        f"{len(rows)} points, {costs['flops']:.3g} FLOPs, {costs['gpu_hours']:,.1f} GPU-hours at "
        f"an assumed {assumed.utilisation:.0%} of {assumed.peak_flops:.3g} FLOP/s"
    )
    if saved := costs["flops_saved"]:
        total += f"\nshared trunks save {saved:.3g} FLOPs, {saved / (saved + costs['flops']):.0%}"
    _show(options, costs, text=Table("", "", rows, [total]).text())


def _submit(options: argparse.Namespace) -> None:
    from pretrain.experiments.submission import snapshot_due_points, submit, submitting

    sweep = read(options)
    with submitting(sweep):
        due = snapshot_due_points(sweep)
        for job, names in submit(sweep, due, options.sbatch):
            print(f"job {job}: {len(names)} points")
    print(
        f"{len(due)} of {len(sweep.points)} points submitted; the others are finished or under way"
    )


def _submit_here(options: argparse.Namespace) -> int:
    if options.jobs > 1:
        # A mistake in the file is then said once.
        read(options)
        if status := at_once([partial(train_here, options)], options.jobs):
            return status
        if all(point.folder.finished for point in read(options).points):
            print("all points are finished")
            return 0
    return train_here(options, is_alone=True)


def train_here(options: argparse.Namespace, *, is_alone: bool = False) -> int:
    with training_job() as (place, stop):
        from pretrain.training.local_sweep import train_due_points

        if place.world > 1:
            raise UserError("--local runs on one rank; start it without a launcher")
        sweep = read(options)
        outcome = train_due_points(sweep, place, stop)
    if outcome.stopped:
        return STOPPED
    if outcome.failed:
        names = " ".join(outcome.failed)
        others = ", and the others are finished" if is_alone else ""
        raise UserError(f"{len(outcome.failed)} points failed{others}: {names}")
    share = f"{len(outcome.trained)} of {len(sweep.points)}"
    if is_alone:
        print(f"{share} points trained; the others were finished or under way")
    return 0


def _status(options: argparse.Namespace) -> None:
    from pretrain.experiments.submission import sweep_progress
    from pretrain.report.tables import Table

    sweep = read(options)
    points = sweep_progress(sweep)
    rows = [{key: point[key] for key in point if key != "error"} for point in points]
    errors = [f"{point['name']}: {point['error']}" for point in points if point["error"]]
    by_status = Counter(point["status"] for point in points)
    counts = ", ".join(f"{count} {status}" for status, count in by_status.items())
    _show(options, points, text=Table("", "", rows, [*errors, f"{counts}, in {sweep.out}"]).text())


def _output_name(whole: str, only: list[str]) -> str:
    """What is made of some points must not replace what was made of all."""
    if not only:
        return whole
    parts = "+".join(sorted(set(only)))
    return f"{whole}-{parts if len(parts) <= 100 else fingerprint(parts)}"


def _fit(options: argparse.Namespace) -> None:
    from pretrain.report.scaling import write_fit

    fits, text = write_fit(
        read(options), options.target_flops, name=_output_name("fit", options.only)
    )
    _show(options, fits, text)


def _evaluate(options: argparse.Namespace, sweep: "Sweep") -> list[str]:
    """Run the finished points' missing evaluations, and return what failed."""
    from pretrain.experiments.sweep_evaluations import evaluate_due, moved_data

    finished = [point for point in sweep.points if point.folder.finished]
    moved = {point.folder.path: moved_data(point) for point in finished if options.data}

    def evaluate(run: Path, line: str) -> None:
        flags = eval.parse_line(run, line)
        if data := moved.get(run):
            flags.data = flags.data or data
            flags.trained_on = [str(data), *(flags.trained_on or ())]
        if flags.judge in (point.name for point in sweep.points):
            flags.judge = str(sweep.out / flags.judge)
        if options.device != "auto":
            flags.device = options.device
        if eval.evaluate_and_print(flags) == STOPPED:
            raise SystemExit(STOPPED)

    return evaluate_due(finished, evaluate)


def evaluate_quietly(options: argparse.Namespace) -> list[str]:
    """Evaluate the points that are finished by now without printing, and return what failed."""
    with redirect_stdout(io.StringIO()):
        return _evaluate(options, read(options))


def evaluate_finished(options: argparse.Namespace) -> None:
    """Evaluate as one of several processes. A last pass tries again what fails, and names it."""
    evaluate_quietly(options)


def _report(options: argparse.Namespace) -> int:
    from pretrain.report.page import write_report

    if find_place().world > 1:
        # The ranks would each take a point, and then pool their rows as if of one model.
        raise UserError(
            "report runs on one rank; start it without a launcher, as often as you like"
        )
    sweep = read(options)
    if options.jobs > 1 and (
        status := at_once([partial(evaluate_finished, options)], options.jobs)
    ):
        return status
    if left := sum(not point.folder.finished for point in sweep.points):
        logger.warning("%d unfinished points are not evaluated; see `pretrain sweep status`", left)
    errors = _evaluate(options, sweep)
    runs = [point.folder.path for point in sweep.points if point.folder.path.exists()]
    if not runs:
        raise UserError(f"no point in {sweep.out} has begun; run `pretrain sweep submit` first")
    with lock_on(sweep.out / ".report.lock"):
        text = write_report(
            runs,
            sweep.out / _output_name("report", options.only),
            baseline=sweep.file.baseline,
            samples=options.samples,
            device=None if options.device == "auto" else options.device,
            unequal_budgets=sweep.file.unequal_budgets,
            published=sweep.file.published,
        )
    print(text)
    if errors:
        raise UserError("the report lacks these evaluations:\n  " + "\n  ".join(errors))
    return 0


def add_templates_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="default: here"
    )


def templates_command(options: argparse.Namespace) -> None:
    """Copy the Slurm templates, DeepSpeed configs and sweep files into a folder, to edit them."""
    for path, is_new in copy_shipped_files(options.folder):
        print(path if is_new else f"{path} is there already, and is kept")
