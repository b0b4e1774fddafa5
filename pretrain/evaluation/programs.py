"""Run a generated program in a process of its own, with limits on time, memory and output.

The limits stop accidents, such as an endless loop. They do not stop a program written to escape.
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
from fractions import Fraction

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


def extract_program(text: str) -> str | None:
    """The fenced code if there is any, from its first `def`, less the lines that break it."""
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
    """What `simple_math_problem()` returns, as text, or None after any failure."""
    for _ in range(_ATTEMPTS):
        status, printed = _run_once(source)
        if status not in _STOP_STATUSES:
            break
    return printed if status == 0 else None


def _run_once(source: str) -> tuple[int, str]:
    """The exit status, and the output."""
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
