"""A trained model's greedy tokens a second: ours, transformers' `generate`, and llama.cpp.

Usage: python benchmarks/engines.py RUN PROMPTS [--new 128] [--steps 16]

PROMPTS has one prompt in each line. Every engine gets one at a time, in float32 on torch's number
of CPU threads, and the time of reading it counts. A model of whole rows fills its row in `--steps`.
"""

import argparse
import re
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from pretrain.data.layouts import FREE
from pretrain.device import keep_freed_memory
from pretrain.export.folder import export
from pretrain.model import Model, load
from pretrain.sampling.completion import given_in


class Cost(NamedTuple):
    tokens: int
    calls: int
    seconds: float


def prompt_ids(model: Model, prompt: str) -> list[int]:
    layout = model.config.prompt_layout
    return [*layout.opening, *given_in(model.row_for(prompt, infill=""), layout)]


def ours(model: Model, prompt: str, **settings: Any) -> Cost:
    (sample,) = model.generate(prompt=prompt, temperature=0, **settings)
    tokens = int((model.row_for(prompt, infill="") == FREE).sum())
    if model.config.network.causal:
        closing = model.config.prompt_layout.has_closing_eos
        tokens = len(sample.ids) - len(prompt_ids(model, prompt)) - closing
    return Cost(tokens, sample.network_calls, sample.seconds)


def with_transformers(model: Model, prompt: str, theirs: Any, new: int) -> Cost:
    ids = torch.tensor([prompt_ids(model, prompt)])
    start = time.perf_counter()
    tokens = theirs.generate(ids, max_new_tokens=new, do_sample=False).shape[1] - ids.shape[1]
    return Cost(tokens, calls=tokens, seconds=time.perf_counter() - start)


def with_llama_cpp(model: Model, prompt: str, file: Path, new: int, steps: int) -> Cost:
    """Its own clock leaves out the loading of the file."""
    # The file tells llama.cpp to add the opening itself.
    opening = len(model.config.prompt_layout.opening)
    text = model.vocabulary.decode(prompt_ids(model, prompt)[opening:])
    usual = f"-m {file} -t {torch.get_num_threads()} --top-k 1 -ctk f32 -ctv f32".split()

    def log_of(program: str, flags: str) -> str:
        command = [program, *usual, *flags.split(), "-p", text]
        return subprocess.run(command, check=True, capture_output=True, errors="replace").stderr

    if model.config.network.causal:
        log = log_of("llama-completion", f"-n {new} -no-cnv")
        (reading, _), (writing, calls) = re.findall(r"eval time = +([\d.]+) ms / +(\d+)", log)
        return Cost(1 + int(calls), 1 + int(calls), (float(reading) + float(writing)) / 1000)
    length = model.config.length
    flags = f"-ub {length} --diffusion-steps {steps} --diffusion-eps 1e-3"
    log = log_of("llama-diffusion-cli", flags)
    (milliseconds,) = re.findall(r"total time: ([\d.]+)", log)
    return Cost(length - len(prompt_ids(model, prompt)), steps, float(milliseconds) / 1000)


def engines(model: Model, scratch: Path, new: int, steps: int) -> dict[str, Callable[..., Cost]]:
    found: dict[str, Callable[..., Cost]] = {}
    if model.config.network.causal:
        for name in sorted(model.noise.samplers.keys() & {"verify", "left-to-right"}):
            found[f"ours, {name}"] = partial(ours, sampler=name, max_new_tokens=new)
        export(model.folder, scratch / "llama", layout="llama")
        theirs = AutoModelForCausalLM.from_pretrained(scratch / "llama", dtype=torch.float32)
        found["transformers"] = partial(with_transformers, theirs=theirs, new=new)
    else:
        found["ours, spread"] = partial(ours, sampler="spread", steps=steps)
    if shutil.which("llama-completion"):
        export(model.folder, scratch / "gguf", layout="gguf")
        found["llama.cpp"] = partial(with_llama_cpp, file=scratch / "gguf", new=new, steps=steps)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--new", type=int, default=128)
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()
    keep_freed_memory()
    model = load(options.run, "cpu")
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    with TemporaryDirectory() as scratch:
        contenders = engines(model, Path(scratch), options.new, options.steps)
        # They take turns, so that a busy machine slows all alike.
        for prompt in options.prompts.read_text("utf-8").splitlines():
            for name, write in contenders.items():
                totals[name].update(write(model, prompt)._asdict())
    for name, total in totals.items():
        tokens, calls, seconds = Cost(**total)
        rate = tokens / seconds
        print(f"{name:20}{tokens:7,} tokens, {tokens / calls:.2f} a call, {rate:.1f} a second")


if __name__ == "__main__":
    main()
