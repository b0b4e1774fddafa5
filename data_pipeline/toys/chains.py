"""Little programs in which each variable depends on another, so that an answer needs depth.

A statement is four tokens: `c= a +3 7` says that c = a + 3, modulo 10, and that c is 7. The first
variable comes from a digit. The statements are shuffled, and the values are the answer.
"""

from pathlib import Path

import numpy as np

from data_pipeline.manifest import Manifest
from data_pipeline.shards import Array
from data_pipeline.toys.grids import grid_vocabulary, write_grids

STATEMENTS = 8
NAMES = "abcdefghijkl"
ADDENDS = 3

# The places of a statement's tokens.
TARGET, SOURCE, ADDEND, VALUE = range(4)

_SYMBOLS = [
    *(str(digit) for digit in range(10)),
    *NAMES,
    *(f"{name}=" for name in NAMES),
    *(f"+{addend}" for addend in range(1, ADDENDS + 1)),
]
# Id 0 is the blank.
_FIRST_DIGIT = 1
_FIRST_SOURCE = _FIRST_DIGIT + 10
_FIRST_TARGET = _FIRST_SOURCE + len(NAMES)
_FIRST_ADDEND = _FIRST_TARGET + len(NAMES)


def prepare_chains(
    out: Path, *, count: int = 400_000, val_last: int = 2000, seed: int = 0
) -> Manifest:
    generator = np.random.default_rng(seed)
    names = generator.random((count, len(NAMES))).argsort(1)[:, :STATEMENTS]
    start = generator.integers(10, size=(count, 1))
    addends = generator.integers(1, ADDENDS + 1, size=(count, STATEMENTS))
    chain = np.empty((count, STATEMENTS, 4), np.int64)
    chain[..., TARGET] = _FIRST_TARGET + names
    chain[..., SOURCE] = np.hstack([_FIRST_DIGIT + start, _FIRST_SOURCE + names[:, :-1]])
    chain[..., ADDEND] = _FIRST_ADDEND + addends - 1
    chain[..., VALUE] = _FIRST_DIGIT + (start + addends.cumsum(1)) % 10
    order = generator.random((count, STATEMENTS)).argsort(1)
    answers = np.take_along_axis(chain, order[..., None], axis=1)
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


def values_in_chain_order(programs: Array) -> Array:
    """The value tokens [B, STATEMENTS] of rows of ids. Column k needs k + 1 additions."""
    statements = programs.reshape(len(programs), STATEMENTS, 4)
    sources = statements[..., SOURCE]
    rows = np.arange(len(programs))
    current = statements[rows, (sources < _FIRST_SOURCE).argmax(1)]
    values = []
    for _ in range(STATEMENTS):
        values.append(current[:, VALUE])
        name = current[:, TARGET] - _FIRST_TARGET + _FIRST_SOURCE
        current = statements[rows, (sources == name[:, None]).argmax(1)]
    return np.stack(values, axis=1)
