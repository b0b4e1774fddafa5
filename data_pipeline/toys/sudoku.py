"""Sudoku, read from a table or generated. A grid is 81 digits, row by row, with 0 for a blank."""

import logging
import random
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
    """Return a row's puzzle and its answer, which is worked out if the row has none."""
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


def _units_of(cell: int) -> tuple[int, int, int]:
    """Return the cell's row (0 to 8), column (9 to 17) and box (18 to 26)."""
    row, column = divmod(cell, 9)
    box = 3 * (row // 3) + column // 3
    return row, 9 + column, 18 + box


def _peers_of(cell: int) -> list[int]:
    units = set(_UNITS[cell])
    return [other for other in range(81) if not units.isdisjoint(_UNITS[other])]


def _free_digits(used: int) -> list[int]:
    """Bit d of `used` is set when the digit d is taken."""
    return [digit for digit in range(1, 10) if not used & (1 << digit)]


_UNITS = [_units_of(cell) for cell in range(81)]
_PEERS = [_peers_of(cell) for cell in range(81)]
_FREE_DIGITS = [_free_digits(used) for used in range(1024)]


def solutions(grid: Sequence[int], order: random.Random | None = None) -> Iterator[list[int]]:
    """Yield every completion, by trying the cell with the fewest candidates first."""
    cells = list(grid)
    used = [0] * 27
    for cell, digit in enumerate(cells):
        if digit == 0:
            continue
        for unit in _UNITS[cell]:
            if used[unit] & (1 << digit):
                return
            used[unit] |= 1 << digit

    def search(blanks: list[int]) -> Iterator[list[int]]:
        if not blanks:
            yield cells.copy()
            return
        best = blanks[0]
        digits = _FREE_DIGITS[0]
        for cell in blanks:
            row, column, box = _UNITS[cell]
            candidates = _FREE_DIGITS[used[row] | used[column] | used[box]]
            if len(candidates) < len(digits):
                best = cell
                digits = candidates
                if len(digits) <= 1:
                    break
        rest = [cell for cell in blanks if cell != best]
        if order is not None:
            digits = order.sample(digits, len(digits))
        for digit in digits:
            cells[best] = digit
            for unit in _UNITS[best]:
                used[unit] ^= 1 << digit
            yield from search(rest)
            for unit in _UNITS[best]:
                used[unit] ^= 1 << digit

    yield from search([cell for cell in range(81) if not cells[cell]])


def solves(puzzle: Sequence[int], answer: Sequence[int]) -> bool:
    """Every row, column and box holds 1 to 9, and every clue is kept."""
    for clue, digit in zip(puzzle, answer, strict=True):
        if not 1 <= digit <= 9 or clue not in (0, digit):
            return False
    return _has_solution(answer)


def _has_solution(grid: Sequence[int]) -> bool:
    return next(solutions(grid), None) is not None


def generate(clues: int, seed: str) -> tuple[list[int], list[int]]:
    """Return a puzzle with this many clues and one solution, and that solution."""
    chance = random.Random(seed)
    while True:
        answer = next(solutions([0] * 81, order=chance))
        puzzle = answer.copy()
        left = 81
        for cell in chance.sample(range(81), 81):
            puzzle[cell] = 0
            if _has_rival(puzzle, cell=cell, digit=answer[cell]):
                puzzle[cell] = answer[cell]
                continue
            left -= 1
            if left == clues:
                return puzzle, answer


def _has_rival(puzzle: list[int], *, cell: int, digit: int) -> bool:
    """Say whether a solution exists with another digit in this cell."""
    taken = {puzzle[peer] for peer in _PEERS[cell]}
    for other in set(range(1, 10)) - {digit} - taken:
        rival = puzzle.copy()
        rival[cell] = other
        if _has_solution(rival):
            return True
    return False
