"""Evaluate a finished run or a checkpoint. Results are kept in the run's eval/ folder."""

import argparse
import json
import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipeline.console import USER_ERROR, at_most, positive
from data_pipeline.errors import UserError, unknown
from pretrain.cli.job import STOPPED, training_job
from pretrain.cli.sample import ON_CPU, add_device_flags, add_sampler_flags
from pretrain.evaluation.tasks import TASKS
from pretrain.sampling.limits import MOST_DRAWS
from pretrain.training.launch import Place

if TYPE_CHECKING:
    import torch

    from pretrain.device import DeviceChoice
    from pretrain.evaluation.context import Context
    from pretrain.evaluation.processes import Processes

logger = logging.getLogger(__name__)

# One process may download and prepare a corpus while the others wait.
TIMEOUT_MINUTES = 12 * 60


def _task(name: str) -> str:
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    return name


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("tasks", nargs="+", type=_task, metavar="TASK", help=", ".join(TASKS))
    add("--data", type=Path, metavar="DIR", help="prepared data; default: the run's own")
    add("--loops", type=positive, nargs="+", metavar="S", help="default: the run's loop.max")
    add("--steps", type=positive, nargs="+", metavar="T")
    add("--temperatures", "--temperature", type=float, nargs="+", metavar="X")
    add_sampler_flags(parser)
    add_device_flags(parser)
    add("--count", type=positive, metavar="N", help="rows, samples or questions")
    add(
        "--draws",
        type=at_most(MOST_DRAWS, positive),
        metavar="N",
        help="noise draws for each row or answer",
    )
    add("--batch", type=positive, metavar="N", help="rows at once; changes no result")
    add("--judge", metavar="NAME_OR_PATH", help="a causal model or an ar run; default: gpt2-large")
    add("--suite", type=Path, metavar="DIR", help="zero-shot: where its prepared corpora lie")
    add("--harness-tasks", nargs="+", metavar="NAME", help="downstream; default: the paper's nine")
    add("--include-path", type=Path, metavar="DIR", help="downstream: local task files")
    add("--questions", metavar="INPUT", help="gsm8k: its test file; default: from the hub")
    add("--run-generated-code", action="store_true", help="gsm8k: allow the programs to run")
    add("--json", action="store_true", help="one task's result, or an object of several by name")


def run(options: argparse.Namespace) -> int:
    with training_job() as (place, stop):
        from pretrain.evaluation.processes import Failure, Processes, Stopped
        from pretrain.evaluation.running import run_tasks
        from pretrain.report.results import results_as_text

        processes = Processes(place.rank, place.world, stop.pending)
        # Libraries print, and standard output is for the results.
        with redirect_stdout(sys.stderr), _device(place, options.device) as device:
            context = processes.attempt(lambda: _context(options, processes, device))
            if isinstance(context, Failure):
                raise UserError(context.text)
            try:
                results, errors = run_tasks(context, options.tasks)
            except Stopped:
                logger.info("stopped by %s; the same command resumes", stop.reason or "a signal")
                return STOPPED
        if not processes.main:
            return USER_ERROR if errors else 0
        if results:
            single = results.get(options.tasks[0]) if len(options.tasks) == 1 else results
            print(json.dumps(single, indent=2) if options.json else results_as_text(results))
        if errors:
            raise UserError("\n  ".join(f"{name}: {error}" for name, error in errors.items()))
        shutil.rmtree(context.progress_folder, ignore_errors=True)
    return 0


@contextmanager
def _device(place: Place, choice: "DeviceChoice") -> Iterator["torch.device"]:
    """With the process group that several processes need."""
    from pretrain.training.device_choice import claim_device
    from pretrain.training.ranks import process_group

    if place.world == 1:
        yield claim_device(place, choice, ON_CPU)
        return
    with process_group(place, TIMEOUT_MINUTES, choice, cpu_flag=ON_CPU) as ranks:
        yield ranks.device


def _context(
    options: argparse.Namespace, processes: "Processes", device: "torch.device"
) -> "Context":
    from pretrain.device import inference_dtype
    from pretrain.evaluation.context import Context, Options, progress_folder
    from pretrain.formats.run_folder import RunFolder
    from pretrain.model import load

    given = {field.name: getattr(options, field.name) for field in fields(Options)}
    chosen = Options(**{key: value for key, value in given.items() if value is not None})
    model = load(options.run, device, inference_dtype(device, options.dtype))
    folder = RunFolder.around(model.folder)
    progress = progress_folder(folder, model, chosen, options.tasks)
    return Context(folder, model, processes, progress, chosen)
