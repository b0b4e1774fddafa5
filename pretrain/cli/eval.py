"""Evaluate a finished run or a checkpoint. Results are kept in the run's eval/ folder."""

import argparse
import contextlib
import json
import logging
import sys
from dataclasses import fields
from pathlib import Path

from data_pipeline.console import positive
from data_pipeline.errors import UserError, unknown
from pretrain.cli.sample import add_sampler_flags
from pretrain.training.launch import export_place, find_place

TASKS = (
    *("nll", "zero-shot", "generation", "reconstruction", "downstream", "gsm8k"),
    *("sudoku", "moons", "markov", "loops"),
)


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
    add("--count", type=positive, metavar="N", help="rows, samples or questions")
    add("--draws", type=positive, metavar="N", help="noise draws for each row or answer")
    add("--batch", type=positive, metavar="N", help="rows at once; changes no result")
    add("--judge", metavar="NAME_OR_PATH", help="a causal model; default: gpt2-large")
    add("--suite", type=Path, metavar="DIR", help="zero-shot: where its prepared corpora lie")
    add("--harness-tasks", nargs="+", metavar="NAME", help="downstream; default: the paper's nine")
    add("--include-path", type=Path, metavar="DIR", help="downstream: local task files")
    add("--questions", metavar="INPUT", help="gsm8k: its test file; default: from the hub")
    add("--run-generated-code", action="store_true", help="gsm8k: allow the programs to run")
    add("--json", action="store_true", help="one task's result, or an object of several by name")


def run(options: argparse.Namespace) -> None:
    if (place := find_place()).world > 1:
        export_place(place)
    if place.rank:
        logging.getLogger("pretrain").setLevel(logging.ERROR)
    from pretrain.evaluation.context import Context, Options
    from pretrain.evaluation.devices import Devices
    from pretrain.evaluation.tasks import run_tasks
    from pretrain.model import load
    from pretrain.report.results import results_as_text
    from pretrain.run_folder import RunFolder

    given = {field.name: getattr(options, field.name) for field in fields(Options)}
    chosen = Options(**{key: value for key, value in given.items() if value is not None})
    # Libraries print, and standard output is for the results.
    with contextlib.redirect_stdout(sys.stderr):
        devices = Devices()
        model = load(options.run, devices.device)
        context = Context(RunFolder.around(model.folder), model, devices, chosen)
        results, errors = run_tasks(context, options.tasks)
    if not devices.main:
        return
    if results:
        single = results.get(options.tasks[0]) if len(options.tasks) == 1 else results
        print(json.dumps(single, indent=2) if options.json else results_as_text(results))
    if errors:
        raise UserError("\n  ".join(f"{name}: {error}" for name, error in errors.items()))
