"""GSM8K: the model writes a Python program for each question, and the program is run.

Each program has a process of its own, with limits on time, memory and output. The limits stop
accidents, such as an endless loop. They do not stop a program written to escape.
"""

import contextlib
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain, islice
from pathlib import Path

import numpy as np

from data_pipeline.builtin import cache_folder
from data_pipeline.errors import UserError
from data_pipeline.sources import hub
from data_pipeline.sources.discovery import find_sources
from data_pipeline.sources.records import ReadOptions, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.stored import fingerprint, read_json, write_json
from pretrain.data.layouts import FREE
from pretrain.draws import Ints
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.generation import grid
from pretrain.evaluation.statistics import mean, named
from pretrain.sampling.process import Sampling

_FINAL_NUMBER = re.compile(r"####\s*(-?\d[\d,]*(\.\d+)?)\s*$")
SECONDS = 1
MEMORY_BYTES = 512 * 2**20
OUTPUT_BYTES = 4096
DROPPED_LINES = 50
# Slurm sends these to every process of a job. They say nothing about the program.
_STOP_STATUSES = (-signal.SIGUSR1, -signal.SIGTERM, -signal.SIGINT)
_ATTEMPTS = 5
_RUNNER = f"""
import builtins, math, resource, signal, sys

limits = dict(AS={MEMORY_BYTES}, FSIZE={OUTPUT_BYTES}, CPU={SECONDS + 1}, CORE=0)
for limit, most in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + limit), (most, most))
source = sys.stdin.buffer.read()

def only_math(name, *_, **__):
    if name != "math":
        raise ImportError(name)
    return math

allowed = {{k: v for k, v in vars(builtins).items() if k not in ("open", "input", "breakpoint")}}
allowed.update(__import__=only_math, print=lambda *_, **__: None)
scope = {{"__builtins__": allowed, "__name__": "program", "math": math}}
signal.setitimer(signal.ITIMER_VIRTUAL, {SECONDS})
exec(source, scope)
result = scope["simple_math_problem"]()
if type(result) in (int, float, str):
    print(result)
"""


def _prefetched(source: str) -> Path:
    return cache_folder() / "questions" / f"{fingerprint(source)}.json"


def prefetch(options: Options, tokenizer: str | Path) -> Iterator[str]:
    """The hub's data is streamed, and so would be in no cache."""
    source = options.questions
    pairs = read_questions(source, count=None)
    if source.startswith(hub.PREFIX):
        _prefetched(source).parent.mkdir(parents=True, exist_ok=True)
        write_json(_prefetched(source), {"pairs": pairs})
    yield f"{source} has {len(pairs):,} questions"


def read_questions(source: str, count: int | None) -> list[tuple[str, str]]:
    """Return each question, and the number after the #### of its answer."""
    if _prefetched(source).exists():
        stored = read_json(_prefetched(source))["pairs"]
        return [(question, number) for question, number in stored[:count]]
    reading = ReadOptions(text_field="answer", prompt_field="question")
    tasks = cut_into_tasks(find_sources([source], reading), reading)
    records = chain.from_iterable(read_task(task, reading, Tally()) for task in tasks)
    pairs: list[tuple[str, str]] = []
    for answer, prompt, _ in islice(records, count):
        number = _FINAL_NUMBER.search(answer.decode())
        if number is None:
            raise UserError(f"{source}: answer {len(pairs) + 1} does not end in '#### NUMBER'")
        question = "" if prompt is None else prompt.decode().removesuffix("\n")
        pairs.append((question, number[1]))
    if not pairs:
        raise UserError(f"{source} holds no question")
    return pairs


def _decodings(context: Context) -> Iterator[Sampling]:
    """Yield the published decodings for this kind of model, unless the user names a sampler."""
    options = context.options
    noise = context.model.noise
    decodings = noise.gsm8k_decodings
    sampler = noise.sampler_for_answers(options.sampler, options.steps)
    if options.sampler or sampler != noise.answering_sampler:
        decodings = [{"sampler": sampler}]
    for decoding in decodings:
        yield from grid(context, [context.model.config.length], **decoding)


def _run_programs(texts: list[str]) -> list[str | None]:
    programs = map(extract_program, texts)
    return [run_program(program) if program else None for program in programs]


def evaluate(context: Context) -> Result:
    model = context.model
    options = context.options
    if model.config.layout != "prompted":
        raise UserError(
            "gsm8k needs a model that was trained on prompts, such as the tinygsm recipe"
        )
    if not options.run_generated_code:
        raise UserError(
            "gsm8k runs the Python that the model writes, in a process with limits but no "
            "isolation; if you accept that, pass --run-generated-code"
        )
    pairs = read_questions(options.questions, options.count)
    layout = model.config.row_layout
    rows: dict[int, Ints] = {}
    for index, (question, _) in enumerate(pairs):
        given = model.vocabulary.encode(question + layout.prompt_end)
        if len(given) < layout.room:
            rows[index] = layout.open_row(given).ids
    results = []
    for sampling in _decodings(context):
        samples = context.complete(np.array(list(rows.values())), sampling) if rows else []
        texts = [
            model.vocabulary.decode(layout.until_end(np.array(sample.ids)[row == FREE].tolist()))
            for sample, row in zip(samples, rows.values(), strict=True)
        ]
        returned = context.map(_run_programs, texts, batch=1, name=["programs"])
        answers = dict(zip(rows, returned, strict=True))
        right = [is_correct(answers.get(index), number) for index, (_, number) in enumerate(pairs)]
        values = {
            **named("accuracy", mean(right)),
            "programs_that_ran": sum(bool(answer) for answer in returned),
            "questions_too_long": len(pairs) - len(rows),
        }
        protocol = sampling.protocol | {
            "data_fingerprint": fingerprint(pairs),
            "questions": len(pairs),
        }
        results.append(context.keep("gsm8k", protocol, values, {"texts": texts, "right": right}))
    return {"results": results}


def extract_program(text: str) -> str | None:
    """Take the fenced code if there is any, from its first `def`, less the lines that break it."""
    fenced = re.search(r"```(?:python)?\s*(.*?)```", text, re.DOTALL)
    _, found, rest = (fenced[1] if fenced else text).partition("def ")
    lines = (found + rest).splitlines()
    fewest = max(len(lines) - DROPPED_LINES, 0)
    for end in range(len(lines), fewest, -1):
        source = "\n".join(lines[:end])
        with (
            contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError),
            warnings.catch_warnings(action="ignore"),
        ):
            compile(source, "program", "exec")
            return source
    return None


def run_program(source: str) -> str | None:
    """Return the result of `simple_math_problem()` as text, or None after any failure."""
    for _ in range(_ATTEMPTS):
        status, printed = _run_once(source)
        if status not in _STOP_STATUSES:
            break
    return printed if status == 0 else None


def _run_once(source: str) -> tuple[int, str]:
    """Return the exit status and the output."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _RUNNER],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.DEVNULL,
            cwd=folder,
            env={"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "")},
            start_new_session=True,
        ) as process:
            try:
                # The program's limit is CPU time, so that a busy machine fails no right answer.
                process.communicate(source.encode(), timeout=10 * SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return process.returncode, output.read(OUTPUT_BYTES).decode(errors="replace").strip()


def is_correct(returned: str | None, expected: str) -> bool:
    """Integers must be equal, and floats within 0.001."""
    truth = Fraction(expected.replace(",", ""))
    returned = (returned or "").replace(",", "")
    try:
        if re.fullmatch(r"-?\d+", returned):
            return int(returned) == truth
        return math.isclose(float(returned), truth, rel_tol=0, abs_tol=1e-3)
    except (ValueError, OverflowError):
        return False
