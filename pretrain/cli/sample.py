"""Generate text from a finished run."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path

from data_pipeline.console import at_most, natural, positive, printable, progress
from pretrain.sampling.limits import MOST_SAMPLES
from pretrain.training.launch import Place

ON_CPU = "--device cpu"

logger = logging.getLogger(__name__)

_SETTINGS = ("sampler", "steps", "loops", "adaptive", "temperature", "top_p", "top_k", "precision")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder, or its model/")
    add("--count", type=at_most(MOST_SAMPLES, positive), default=1, metavar="N")
    add("--prompt", default="", metavar="TEXT", help="how each sample starts")
    add("--infill", default="", metavar="TEXT", help="text with gaps of N tokens: 'a <gap:3> b'")
    add("--steps", type=positive, metavar="T", help="denoising steps; default: the row length")
    add("--loops", type=positive, metavar="S", help="default: the run's loop.max")
    add("--temperature", type=float, metavar="X", help="0 takes the likeliest token")
    add("--top-k", type=positive, metavar="K", help="positions a step for --sampler top-k")
    add_sampler_flags(parser)
    add_device_flags(parser)
    add("--watch", action="store_true", help="on a terminal, show the text being denoised")
    add("--json", action="store_true")


def add_sampler_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--sampler", metavar="NAME", help="ancestral, greedy, top-k or left-to-right")
    add(
        "--adaptive",
        type=float,
        nargs="?",
        const=0.1,
        metavar="X",
        help="stop looping when a sequence changes by less than X (0.1)",
    )
    add("--top-p", type=float, metavar="X", help="keep the likeliest tokens up to this mass")
    add(
        "--precision", choices=["float64", "float32"], help="float32 is the references' biased draw"
    )
    add("--seed", type=natural, default=0, metavar="N")


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU, if any")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the network's matmuls; default: bfloat16 on a GPU, and float32 on a CPU",
    )


@contextmanager
def _screen(wanted: bool) -> Iterator[Callable[[str], None] | None]:
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda text: live.update(Text(printable(text).replace("<|mask|>", "░")), refresh=True)


def run(options: argparse.Namespace) -> None:
    from pretrain.device import default_device, inference_dtype
    from pretrain.model import load
    from pretrain.training.device_choice import claim_device

    choice = options.device
    if choice == "auto" and default_device().type == "cpu":
        choice = "cpu"
    device = claim_device(Place(), choice, ON_CPU)
    model = load(options.run, device, inference_dtype(device, options.dtype))
    settings = {key: getattr(options, key) for key in _SETTINGS}
    sampler = model.sampling(**settings).sampler
    if options.steps and not model.noise.samplers[sampler].takes_steps:
        logger.info(
            "the %s sampler takes as many steps as it needs, so --steps has no effect", sampler
        )
    with (
        _screen(options.watch) as watch,
        nullcontext() if watch else progress("sample", options.count, transient=True) as show,
    ):
        samples = model.generate(
            options.count,
            prompt=options.prompt,
            infill=options.infill,
            seed=options.seed,
            watch=watch,
            progress=show,
            **settings,
        )
    if options.json:
        print(json.dumps([asdict(sample) for sample in samples]))
        return
    for number, sample in enumerate(samples, 1):
        logger.info(
            "--- sample %d (%s): entropy %.2f, %d network calls, %.3g loops a call, %.3g FLOPs",
            number,
            sample.precision,
            sample.entropy,
            sample.network_calls,
            sample.mean_loops,
            sample.flops,
        )
        print(printable(sample.text), flush=True)
