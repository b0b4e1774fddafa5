"""Sudoku, read from a table or generated. A digit's id is the digit, and a blank's is 0."""

import logging
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.manifest import Manifest
from data_pipeline.sources.delimited import rows_of
from data_pipeline.sources.records import Piece, ReadOptions, Source, Tally
from data_pipeline.sources.streams import TextStream
from data_pipeline.toys.grids import grid_vocabulary, require_room, write_grids
from data_pipeline.toys.sudoku_solver import generate, solutions, solves

logger = logging.getLogger(__name__)

FEWEST_CLUES = 24
_GRID = re.compile(r"[0-9._]{81}")
# What is left of a grid that was cut short, or that a spreadsheet took for a number.
_DAMAGED_GRID = re.compile(r"\d{9}|\d[eE]\+")

Pair = tuple[Sequence[int], Sequence[int]]


def prepare_sudoku(
    out: Path,
    *,
    table: Path | None = None,
    count: int = 101_000,
    clues: int = 40,
    val_last: int = 1000,
    seed: int = 0,
) -> Manifest:
    if table:
        # The table's length is not known yet, so only the folder can be checked.
        require_room(out, count=val_last + 1, held_out=val_last)
        pairs = list(_read(table))
    else:
        require_room(out, count=count, held_out=val_last)
        pairs = list(_generated(count=count, clues=clues, seed=seed))
    distinct = _without_repeats(pairs)
    if not distinct:
        raise UserError(
            f"{table} holds no puzzle; a row needs a cell of 81 digits, 0 or . for a blank"
        )
    return write_grids(
        out,
        grid_vocabulary("123456789"),
        answers=np.array([answer for _, answer in distinct]),
        puzzles=np.array([puzzle for puzzle, _ in distinct]),
        held_out=val_last,
        task="sudoku",
    )


def _without_repeats(pairs: Sequence[Pair]) -> list[Pair]:
    """A repeated puzzle could lie in both splits."""
    by_puzzle = {tuple(puzzle): (puzzle, answer) for puzzle, answer in pairs}
    if len(by_puzzle) < len(pairs):
        logger.warning("left out %d repeated puzzles", len(pairs) - len(by_puzzle))
    return list(by_puzzle.values())


def _generated(*, count: int, clues: int, seed: int) -> Iterator[Pair]:
    if not FEWEST_CLUES <= clues <= 80:
        raise UserError(
            f"--clues must lie between {FEWEST_CLUES} and 80; read harder puzzles from a file"
        )
    with progress("puzzles", count) as update:
        for number in range(count):
            yield generate(clues, f"{seed} {number}")
            update(number + 1, "")


def _read(path: Path) -> Iterator[Pair]:
    """Cells are known by their form, so headings, their order and other columns do not matter."""
    piece = Piece(Source(str(path), format="csv"), size=0)
    stream = TextStream(piece, ReadOptions())
    in_headings = True
    for line, row in rows_of(stream, "csv", Tally()):
        cells = [cell.strip().lstrip("'") for cell in row] if isinstance(row, list) else []
        grids = [_digits(cell) for cell in cells if _GRID.fullmatch(cell)]
        if grids or any(_DAMAGED_GRID.search(cell) for cell in cells):
            in_headings = False
        if not in_headings:
            yield _pair(grids, stream.place(line))


def _digits(cell: str) -> list[int]:
    return [int(character) if character.isdigit() else 0 for character in cell]


def _pair(grids: list[list[int]], place: str) -> Pair:
    """A row's puzzle and its answer, which is worked out if the row has none."""
    puzzles = [grid for grid in grids if 0 in grid]
    if len(puzzles) != 1:
        raise UserError(
            f"{place}: expected one puzzle of 81 digits, with 0 or . for a blank. "
            "A spreadsheet drops digits unless the column is text"
        )
    puzzle = puzzles[0]
    answers = [grid for grid in grids if 0 not in grid]
    if not answers:
        answers = list(islice(solutions(puzzle), 2))
    if len(answers) > 1:
        problem = "has more than one solution"
    elif not answers or not solves(puzzle, answer=answers[0]):
        problem = "has no valid solution here"
    else:
        return puzzle, answers[0]
    raise UserError(f"{place}: the puzzle {problem}; mend or remove the row")
