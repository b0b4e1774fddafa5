"""Generate text from a finished run."""

import argparse
import json
import logging
from dataclasses import asdict
from pathlib import Path

from data_pipeline.console import positive, printable

logger = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run folder, or its model/")
    add("--steps", type=positive, metavar="T", help="denoising steps; default: the row length")
    add("--loops", type=positive, metavar="S", help="default: the run's loop.max")
    add("--count", type=positive, default=1, metavar="N")
    add("--prompt", default="", metavar="TEXT")
    add("--temperature", type=float, default=1.0, metavar="X", help="0 takes the likeliest token")
    add("--seed", type=int, default=0, metavar="N")
    add("--json", action="store_true")


def run(options: argparse.Namespace) -> None:
    from pretrain.model import load

    model = load(options.run)
    if options.steps and model.config.noise == "none":
        logger.info("an autoregressive model takes one step a token, so --steps has no effect")
    samples = model.generate(
        options.count,
        prompt=options.prompt,
        steps=options.steps,
        loops=options.loops,
        temperature=options.temperature,
        seed=options.seed,
    )
    if options.json:
        print(json.dumps([asdict(sample) for sample in samples]))
        return
    for number, sample in enumerate(samples, 1):
        logger.info(
            "--- sample %d: entropy %.2f, %d network calls, %.3g FLOPs",
            *(number, sample.entropy, sample.network_calls, sample.flops),
        )
        print(printable(sample.text), flush=True)
