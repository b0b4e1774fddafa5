"""Evaluate a finished run, a milestone or a checkpoint. Results go into the run's eval/ folder."""

import argparse
import json
import logging
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.console import USER_ERROR, Assignments, Parser, at_most, natural, positive
from data_pipeline.errors import UserError, unknown
from pretrain import plugins
from pretrain.cli.flags import given_flags, refuse_unused
from pretrain.cli.sample import (
    ON_CPU,
    add_device_flags,
    add_sampler_flags,
    add_trust_flag,
    check_against_models,
)
from pretrain.evaluation.tasks import TASKS, flags_read_by
from pretrain.sampling.limits import MOST_DRAWS
from pretrain.training.job import training_job
from pretrain.training.launching.launch import Place
from pretrain.training.launching.stopping import STOPPED, StopRequest

if TYPE_CHECKING:
    import torch

    from pretrain.device import DeviceChoice
    from pretrain.evaluation.context import Context, Options
    from pretrain.evaluation.workers import Workers
    from pretrain.ranks import Ranks

logger = logging.getLogger(__name__)

# One process may download and prepare a corpus while the others wait.
TIMEOUT_MINUTES = 12 * 60


def task_name(name: str) -> str:
    if name not in TASKS and not plugins.names_a_plugin(name, plugins.TASKS):
        raise unknown("task", name, [*TASKS, *plugins.installed_names(plugins.TASKS)])
    return name


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add(
        "tasks", nargs="+", type=task_name, metavar="TASK", help=f"{', '.join(TASKS)}, or a plug-in"
    )
    add("--data", type=Path, metavar="DIR", help="prepared data; default: the run's own")
    add("--overlong", choices=["cut", "skip"], help="for documents that are longer than a row")
    add(
        "--trained-on",
        action="append",
        metavar="DIR",
        help="where the model's training data lies now, or `gone`; repeatable",
    )
    add("--loops", type=positive, nargs="+", metavar="S", help="default: the run's loop.max")
    add("--steps", type=positive, nargs="+", metavar="T")
    add("--temperatures", "--temperature", type=float, nargs="+", metavar="X")
    add_sampler_flags(parser)
    add(
        "--task-set",
        action=Assignments,
        dest="task_settings",
        metavar="KEY=VALUE",
        help="a setting of a task; repeatable",
    )
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument("--seed", type=natural, default=0, metavar="N")
    seeds.add_argument("--seeds", type=natural, nargs="+", metavar="N", help="once with each")
    add("--milestones", action="store_true", help="the run's milestones too; it may be unfinished")
    add_device_flags(parser)
    add_trust_flag(parser)
    add("--count", type=positive, metavar="N", help="rows, samples or questions")
    add(
        "--draws",
        type=at_most(MOST_DRAWS, positive),
        metavar="N",
        help="noise draws for each row or answer",
    )
    add("--shots", type=natural, metavar="N", help="downstream: examples before each question")
    add("--batch", type=positive, metavar="N", help="rows at once; changes only rounding")
    add_source_flags(parser)
    add("--run-generated-code", action="store_true", help="gsm8k: allow the programs to run")
    add("--json", action="store_true", help="one task's result, or an object of several by name")


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for what tasks read besides the model. `prefetch` has these too."""
    add = parser.add_argument
    add("--judge", metavar="NAME_OR_PATH", help="a causal model or an ar run; default: gpt2-large")
    add("--suite", type=Path, metavar="DIR", help="where the prepared --corpora lie")
    add(
        "--corpora",
        nargs="+",
        metavar="NAME",
        help="zero-shot and reconstruction: presets, or folders in --suite",
    )
    add("--harness-tasks", nargs="+", metavar="NAME", help="downstream; default: the paper's nine")
    add("--include-path", type=Path, metavar="DIR", help="downstream: local task files")
    add("--questions", metavar="INPUT", help="gsm8k: its test file; default: from the hub")


def task_options(options: argparse.Namespace) -> "Options":
    from pretrain.evaluation.context import Options

    given = {field.name: getattr(options, field.name, None) for field in fields(Options)}
    return Options(**{key: value for key, value in given.items() if value is not None})


def check_flags(
    options: argparse.Namespace, add: Callable[[argparse.ArgumentParser], None] = add_flags
) -> None:
    """Each given flag of `add` must be read by one of the tasks. A plug-in may read any."""
    if TASKS.keys() >= set(options.tasks):
        read = flags_read_by(options.tasks, has_corpora=bool(options.corpora))
        user = " and ".join(dict.fromkeys(options.tasks))
        refuse_unused(given_flags(options, add), read, user=user)


def run(options: argparse.Namespace) -> int:
    check_flags(options)
    return evaluate_and_print(options, is_for_one_model=True)


def evaluate_and_print(options: argparse.Namespace, *, is_for_one_model: bool = False) -> int:
    """A sweep gives one line to models of several kinds, of which some may take no steps."""
    with training_job() as (place, stop):
        from pretrain.evaluation.workers import Stopped
        from pretrain.formats.run_folder import RunFolder
        from pretrain.report.evaluations import results_as_text

        if is_for_one_model and options.steps and TASKS.keys() >= set(options.tasks):
            models = RunFolder(options.run).kept_models() if options.milestones else [options.run]
            check_against_models(options, models[:1])
        try:
            results, errors = evaluate(options, place, stop)
        except Stopped:
            logger.info("stopped by %s; the same command resumes", stop.reason or "a signal")
            return STOPPED
        if place.rank:
            return USER_ERROR if errors else 0
        if results:
            single = results.get(options.tasks[0]) if len(options.tasks) == 1 else results
            if text := json.dumps(single, indent=2) if options.json else results_as_text(results):
                print(text)
        if errors:
            raise UserError(errors)
        if is_for_one_model and "downstream" in results:
            _require_written_answers(options, results["downstream"]["results"])
    return 0


def _require_written_answers(options: argparse.Namespace, results: list[dict[str, Any]]) -> None:
    """Only its results show whether any task of lm-eval has used a sampler."""
    from pretrain.evaluation.downstream import has_sampled

    others = [name for name in options.tasks if name != "downstream"]
    is_read = not TASKS.keys() >= set(others) or any("steps" in TASKS[n].flags for n in others)
    if (options.sampler or options.steps) and not (is_read or has_sampled(results)):
        raise UserError(
            "these tasks only score given answers, so the results are those without --sampler "
            "and --steps"
        )


def parse_line(run: Path, line: str) -> argparse.Namespace:
    """Return the tasks and flags of one command, as a sweep file has them."""
    parser = Parser(prog="pretrain eval", allow_abbrev=False)
    add_flags(parser)
    return parser.parse_args([str(run.absolute()), *shlex.split(line)])


def evaluate(
    options: argparse.Namespace, place: Place, stop: StopRequest
) -> tuple[dict[str, Any], str]:
    """Return the results by task, and the errors of the tasks that failed."""
    from pretrain.evaluation.running import check_task_settings, merge_results, run_tasks
    from pretrain.evaluation.workers import Workers

    results: dict[str, Any] = {}
    errors: dict[str, str] = {}
    journals = []
    # Libraries print, and standard output is for the results.
    with redirect_stdout(sys.stderr), _ranks(place, options.device) as ranks:
        workers = Workers(ranks, stop.pending)
        if options.task_settings:
            workers.require(partial(check_task_settings, options.tasks, options.task_settings))
        for context in _contexts(options, workers, ranks.device):
            found, failed = run_tasks(context, options.tasks)
            results = merge_results(results, found)
            errors |= failed
            journals.append(context.progress_folder)
    if workers.main and not errors:
        for folder in journals:
            shutil.rmtree(folder, ignore_errors=True)
    return results, "\n  ".join(f"{name}: {error}" for name, error in errors.items())


@contextmanager
def _ranks(place: Place, choice: "DeviceChoice") -> Iterator["Ranks"]:
    """Claim a device, and join the process group that several processes need."""
    from pretrain.ranks import Ranks
    from pretrain.training.launching.process_group import claim_device, process_group

    if place.world == 1:
        yield Ranks(0, 1, claim_device(place, choice, ON_CPU), timedelta(minutes=TIMEOUT_MINUTES))
        return
    with process_group(place, TIMEOUT_MINUTES, choice, ON_CPU, sends_tensors=False) as ranks:
        yield ranks


def _contexts(
    options: argparse.Namespace, workers: "Workers", device: "torch.device"
) -> Iterator["Context"]:
    """Yield a context for each model and seed."""
    from pretrain.evaluation.context import Context, progress_folder
    from pretrain.formats.run_folder import RunFolder
    from pretrain.model import load_for_inference

    paths = [options.run]
    if options.milestones:
        paths = workers.require(partial(workers.on_main, RunFolder(options.run).kept_models))
    load = partial(load_for_inference, trust_code=options.trust_code)
    for path in paths:
        model = workers.require(partial(load, path, device, options.dtype))
        if model.config.imported_from:
            folder = RunFolder(model.folder)
        else:
            folder = workers.require(partial(RunFolder.around, model.folder))
        for seed in options.seeds or [options.seed]:
            chosen = replace(task_options(options), seed=seed)
            progress = progress_folder(folder, model, chosen, options.tasks)
            yield Context(folder, model, workers, progress, chosen)
