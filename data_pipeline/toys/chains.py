"""Little programs in which each variable depends on the one before, so that an answer needs depth.

A statement is four tokens: `c= a *2 4` says that c = a * 2, modulo 5, and that c is 4. The first
variable comes from a digit. The values are the answer.
"""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.shards import Array
from data_pipeline.toys.grids import grid_vocabulary, write_grids

STATEMENTS = 8
NAMES = "abcdefghijkl"
MODULUS = 5
# Each is x -> factor * x + addend. They do not commute, so counting them gives no answer.
OPERATIONS = {"+1": (1, 1), "+2": (1, 2), "*2": (2, 0), "*3": (3, 0)}

# The places of a statement's tokens.
TARGET, SOURCE, OPERATION, VALUE = range(4)

_SYMBOLS = [
    *(str(digit) for digit in range(MODULUS)),
    *NAMES,
    *(f"{name}=" for name in NAMES),
    *OPERATIONS,
]
# Id 0 is the blank.
_FIRST_DIGIT = 1
_FIRST_SOURCE = _FIRST_DIGIT + MODULUS
_FIRST_TARGET = _FIRST_SOURCE + len(NAMES)
_FIRST_OPERATION = _FIRST_TARGET + len(NAMES)


def prepare_chains(
    out: Path, *, count: int = 400_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    generator = np.random.default_rng(seed)
    names = generator.random((count, len(NAMES))).argsort(1)[:, :STATEMENTS]
    start = generator.integers(MODULUS, size=count)
    operations = generator.integers(len(OPERATIONS), size=(count, STATEMENTS))
    answers = np.empty((count, STATEMENTS, 4), np.int64)
    answers[..., TARGET] = _FIRST_TARGET + names
    answers[:, 0, SOURCE] = _FIRST_DIGIT + start
    answers[:, 1:, SOURCE] = _FIRST_SOURCE + names[:, :-1]
    answers[..., OPERATION] = _FIRST_OPERATION + operations
    answers[..., VALUE] = _FIRST_DIGIT + _run(start, operations)
    puzzles = answers.copy()
    puzzles[..., VALUE] = 0
    return write_grids(
        out,
        grid_vocabulary(_SYMBOLS),
        answers=answers.reshape(count, -1),
        puzzles=puzzles.reshape(count, -1),
        held_out=val_last,
        task="chains",
    )


def _run(start: Array, operations: Array) -> Array:
    factors, addends = np.array(list(OPERATIONS.values())).T
    value = start
    values = []
    for operation in operations.T:
        value = (factors[operation] * value + addends[operation]) % MODULUS
        values.append(value)
    return np.stack(values, axis=1)


def value_tokens(programs: Array) -> Array:
    """[B, STATEMENTS], of rows of ids. Column k needs k + 1 operations."""
    return programs.reshape(len(programs), STATEMENTS, 4)[..., VALUE]
