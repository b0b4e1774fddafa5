"""Generate text from one or several models, or a page that shows them at work."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_pipeline.console import Assignments, at_most, natural, positive, printable, progress
from data_pipeline.errors import UserError
from pretrain.sampling.limits import MOST_SAMPLES
from pretrain.training.launching.launch import Place

if TYPE_CHECKING:
    from pretrain.model import Model, Sample
    from pretrain.sampling.prompts import Prompt

ON_CPU = "--device cpu"

logger = logging.getLogger(__name__)

_SETTINGS = (
    "sampler_settings",
    "adaptive",
    "temperature",
    "top_p",
    "top_k",
    "precision",
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a finished run, or any model")
    add("--count", type=at_most(MOST_SAMPLES, positive), default=1, metavar="N")
    add("--prompt", action="append", metavar="TEXT", help="how each sample starts; repeatable")
    add(
        "--chat",
        action="store_true",
        help="answer each --prompt in turn, or else each line of standard input",
    )
    add("--system", metavar="TEXT", help="the first message of a --chat")
    add("--infill", default="", metavar="TEXT", help="text with gaps of N tokens: 'a <gap:3> b'")
    add("--max-new-tokens", type=positive, metavar="N", help="default: as many as fill the row")
    add("--steps", type=_counts, metavar="T", help="such as 16 or 4,16; default: the row length")
    add("--loops", type=_counts, metavar="S", help="such as 4 or 1,4; default: the run's loop.max")
    add("--temperature", type=float, metavar="X", help="0 takes the likeliest token")
    add("--top-k", type=positive, metavar="K", help="positions a step for --sampler top-k")
    add_sampler_flags(parser)
    add("--seed", type=natural, default=0, metavar="N")
    add_device_flags(parser)
    add("--watch", action="store_true", help="on a terminal, show the text being denoised")
    add_trust_flag(parser)
    add("--html", type=Path, metavar="FILE", help="write a page that shows each step")
    add("--json", action="store_true")


def _counts(text: str) -> list[int]:
    return [positive(part) for part in text.split(",")]


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust-code", action="store_true", help="import the plug-in that the model names"
    )


def add_sampler_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--sampler",
        metavar="NAME",
        help="ancestral (the default), spread, threshold, entropy-bound, remask, top-k, "
        "left-to-right, greedy, or your own MODULE:FUNCTION",
    )
    add(
        "--sampler-set",
        action=Assignments,
        dest="sampler_settings",
        metavar="KEY=VALUE",
        help="a setting of that sampler; repeatable",
    )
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


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU, if any")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="of the network's matmuls; default: bfloat16 on a GPU, but float32 on a CPU and for a "
        "model imported from a finer file",
    )


@contextmanager
def _screen(is_asked_for: bool) -> Iterator[Callable[[str], None] | None]:
    if not (is_asked_for and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(stderr=True), transient=True, auto_refresh=False) as live:
        yield lambda text: live.update(Text(printable(text).replace("<|mask|>", "░")), refresh=True)


def _settings(options: argparse.Namespace, model: "Model") -> list[dict[str, Any]]:
    """List each distinct combination. Among several models, only looped ones get loops."""
    shared = {key: getattr(options, key) for key in _SETTINGS}
    loop_counts = options.loops or [None]
    if len(options.runs) > 1 and model.config.loops == 1:
        loop_counts = [None]
        shared["adaptive"] = None
    found = []
    for name in dict.fromkeys(options.sampler.split(",")) if options.sampler else [None]:
        own = shared | {"sampler": name}
        step_counts = options.steps or [None]
        sampler = model.sampling(**own).sampler
        if options.steps and not model.noise.sampler(sampler).takes_steps:
            logger.info("the %s sampler sets its own pace, so --steps has no effect", sampler)
            step_counts = [None]
        pairs = dict.fromkeys(product(loop_counts, step_counts))
        found += [own | {"loops": loops, "steps": steps} for loops, steps in pairs]
    return found


def _generate(
    options: argparse.Namespace,
    model: "Model",
    settings: dict[str, Any],
    prompts: list["Prompt"],
    max_new_tokens: int | None,
) -> list["Sample"]:
    total = options.count * len(prompts)
    with (
        _screen(options.watch) as watch,
        nullcontext() if watch else progress("sample", total, transient=True) as show,
    ):
        return model.generate(
            options.count,
            prompt=prompts,
            infill=options.infill,
            max_new_tokens=max_new_tokens,
            seed=options.seed,
            watch=watch,
            progress=show,
            **settings,
        )


def _batches(
    options: argparse.Namespace, model: "Model", settings: dict[str, Any]
) -> Iterator[list["Sample"]]:
    """A chat has one for each turn, and goes on from that turn's first sample."""
    from pretrain.chat import Chat

    if not options.chat:
        yield _generate(options, model, settings, options.prompt or [""], options.max_new_tokens)
        return
    chat = Chat(model, options.system)
    for turn in options.prompt or filter(None, map(str.strip, sys.stdin)):
        yield chat.answer(
            turn,
            generate=lambda turns, limit: _generate(options, model, settings, [turns], limit),
            max_new_tokens=options.max_new_tokens,
        )


def _check(options: argparse.Namespace) -> None:
    if options.system and not options.chat:
        raise UserError("--system is for --chat")
    if options.html and options.watch:
        raise UserError("--html shows the steps in its page, and would ignore --watch")
    if options.html and (options.count > 1 or len(options.prompt or ()) > 1):
        raise UserError("--html shows one sample of each model; leave --count out, with one prompt")
    counts = [len(options.runs), len(options.steps or "."), len(options.loops or ".")]
    is_repeated = max(counts) > 1 or "," in (options.sampler or "")
    if options.chat and not options.prompt and (is_repeated or options.html):
        raise UserError("standard input serves one chat; give its turns with --prompt")


def check_against_models(options: argparse.Namespace, paths: list[Path]) -> None:
    """Among several models and samplers, a flag is for those that take it, so one must."""
    from pretrain.formats.model_folder import find_model
    from pretrain.objectives.stand_ins import objective_of_model

    configs = [find_model(path)[1] for path in paths]
    asks_for_loops = max(options.loops or [1]) > 1 or options.adaptive is not None
    if asks_for_loops and all(config.loops == 1 for config in configs):
        raise UserError(
            "each model here was trained without loops; leave --loops and --adaptive out"
        )
    if not options.steps or any(config.needed_code for config in configs):
        return
    names = options.sampler.split(",") if options.sampler else [None]
    refusals = []
    for config, name in product(configs, names):
        try:
            objective_of_model(config).noise_kind.require_steps(name)
        except UserError as error:
            refusals.append(error)
    if len(refusals) == len(configs) * len(names):
        raise refusals[0]


def _print(name: str, samples: list["Sample"]) -> None:
    for number, sample in enumerate(samples, 1):
        logger.info(
            "--- %ssample %d (%s): entropy %.2f, %d network calls, %.3g loops a call, %.3g FLOPs",
            name,
            number,
            sample.precision,
            sample.entropy,
            sample.network_calls,
            sample.mean_loops,
            sample.flops,
        )
        print(printable(sample.text), flush=True)


def run(options: argparse.Namespace) -> None:
    from pretrain.device import default_device
    from pretrain.model import load_for_inference
    from pretrain.report.denoising_page import record, require_free, write_page
    from pretrain.training.launching.process_group import claim_device

    _check(options)
    check_against_models(options, options.runs)
    if options.html:
        require_free(options.html)
    choice = options.device
    if choice == "auto" and default_device().type == "cpu":
        choice = "cpu"
    device = claim_device(Place(), choice, ON_CPU)
    records = []
    panels = []
    for path in options.runs:
        model = load_for_inference(path, device, options.dtype, trust_code=options.trust_code)
        if options.chat:
            model = model.in_chat
            _ = model.chat_template
        for settings in _settings(options, model):
            batches: Iterable[list[Sample]]
            if options.html:
                (text,) = options.prompt or [""]
                opening = [{"role": "system", "content": options.system}] if options.system else []
                turns = [*opening, {"role": "user", "content": text}]
                row = model.row_for(turns if options.chat else text, options.infill)
                sample, panel = record(
                    model,
                    str(path),
                    row,
                    model.sampling(**settings),
                    options.seed,
                    options.max_new_tokens,
                )
                panels.append(panel)
                batches = [[sample]]
            else:
                batches = _batches(options, model, settings)
            for samples in batches:
                if options.json:
                    records += [asdict(sample) | {"run": str(path)} for sample in samples]
                else:
                    _print(f"{path}, " if len(options.runs) > 1 else "", samples)
    if options.json:
        print(json.dumps(records))
    if options.html:
        write_page(options.html, panels)
        logger.info("the page is %s", options.html)
