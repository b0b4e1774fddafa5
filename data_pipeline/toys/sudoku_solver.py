"""Solve and generate Sudoku. A grid is 81 digits, row by row, with 0 for a blank."""

import random
from collections.abc import Iterator, Sequence


def _units_of(cell: int) -> tuple[int, int, int]:
    """The cell's row (0 to 8), column (9 to 17) and box (18 to 26)."""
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
    """Every completion, by trying the cell with the fewest candidates first."""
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
    """A puzzle with this many clues and one solution, and that solution."""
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
    """Whether a solution exists with another digit in this cell."""
    taken = {puzzle[peer] for peer in _PEERS[cell]}
    for other in set(range(1, 10)) - {digit} - taken:
        rival = puzzle.copy()
        rival[cell] = other
        if _has_solution(rival):
            return True
    return False
