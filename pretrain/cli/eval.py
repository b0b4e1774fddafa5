"""Evaluate a finished run. Results are kept in its eval/ folder."""

import argparse
import json
from pathlib import Path

from pretrain.training.launch import export_place, find_place


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN")
    add("tasks", nargs="+", choices=["nll"], metavar="TASK", help="nll")
    add("--data", type=Path, metavar="DIR", help="default: the run's own")
    add("--json", action="store_true")


def run(options: argparse.Namespace) -> None:
    if (place := find_place()).world > 1:
        export_place(place)
    from pretrain.evaluation import nll
    from pretrain.evaluation.context import Context
    from pretrain.evaluation.devices import Devices
    from pretrain.model import load
    from pretrain.run_folder import RunFolder

    devices, data = Devices(), [options.data] if options.data else []
    result = nll.evaluate(
        Context(RunFolder(options.run), load(options.run, devices.device), devices, data)
    )
    if devices.main:
        print(json.dumps(result, indent=2) if options.json else f"NLL {result['nll']:.4f}")
