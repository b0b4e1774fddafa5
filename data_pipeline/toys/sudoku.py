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
    require_room(out, val_last + 1 if table else count, val_last)
    pairs = list(_read(table) if table else _generated(count, clues, seed))
    # A repeated puzzle could lie in both splits.
    distinct = list({tuple(puzzle): (puzzle, answer) for puzzle, answer in pairs}.values())
    if len(distinct) < len(pairs):
        logger.warning("left out %d repeated puzzles", len(pairs) - len(distinct))
    if not distinct:
        raise UserError(
            f"{table} holds no puzzle; a row needs a cell of 81 digits, 0 or . for a blank"
        )
    puzzles, answers = np.array(distinct).swapaxes(0, 1)
    return write_grids(out, grid_vocabulary("123456789"), answers, puzzles, val_last, "sudoku")


def _generated(count: int, clues: int, seed: int) -> Iterator[Pair]:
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
    stream, begun = TextStream(Piece(Source(str(path), "csv"), 0), ReadOptions()), False
    for line, row in rows_of(stream, "csv", Tally()):
        cells = [cell.strip().lstrip("'") for cell in row] if isinstance(row, list) else []
        grids = [
            [int(c) if c.isdigit() else 0 for c in cell] for cell in cells if _GRID.fullmatch(cell)
        ]
        if (
            not grids
            and not begun
            and not any(re.search(r"\d{9}|\d[eE]\+", cell) for cell in cells)
        ):
            continue
        begun, puzzles = True, [grid for grid in grids if 0 in grid]
        if len(puzzles) != 1:
            raise UserError(
                f"{stream.place(line)}: expected one puzzle of 81 digits, with 0 or . for a blank. "
                "A spreadsheet drops digits unless the column is text"
            )
        answers = [grid for grid in grids if 0 not in grid] or list(
            islice(solutions(puzzles[0]), 2)
        )
        if len(answers) != 1 or not solves(puzzles[0], answers[0]):
            problem = (
                "has more than one solution" if len(answers) > 1 else "has no valid solution here"
            )
            raise UserError(f"{stream.place(line)}: the puzzle {problem}; mend or remove the row")
        yield puzzles[0], answers[0]
