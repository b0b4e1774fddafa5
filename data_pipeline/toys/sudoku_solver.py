"""Solve and generate Sudoku. A grid is 81 digits, row by row, with 0 for a blank."""

import random
from collections.abc import Iterator, Sequence

_UNITS = [(cell // 9, 9 + cell % 9, 18 + cell // 27 * 3 + cell % 9 // 3) for cell in range(81)]
_DIGITS = [[digit for digit in range(1, 10) if not used >> digit & 1] for used in range(1024)]


def solutions(grid: Sequence[int], order: random.Random | None = None) -> Iterator[list[int]]:
    """Every completion, by trying the cell with the fewest candidates first."""
    cells, used = list(grid), [0] * 27
    for cell, digit in enumerate(cells):
        for unit in _UNITS[cell] if digit else ():
            if used[unit] >> digit & 1:
                return
            used[unit] |= 1 << digit

    def search(blanks: list[int]) -> Iterator[list[int]]:
        if not blanks:
            yield cells.copy()
            return
        best, digits = blanks[0], _DIGITS[0]
        for cell in blanks:
            row, column, box = _UNITS[cell]
            candidates = _DIGITS[used[row] | used[column] | used[box]]
            if len(candidates) < len(digits):
                best, digits = cell, candidates
                if len(digits) <= 1:
                    break
        rest = [cell for cell in blanks if cell != best]
        for digit in order.sample(digits, len(digits)) if order else digits:
            cells[best] = digit
            for unit in _UNITS[best]:
                used[unit] ^= 1 << digit
            yield from search(rest)
            for unit in _UNITS[best]:
                used[unit] ^= 1 << digit

    yield from search([cell for cell in range(81) if not cells[cell]])


def solves(puzzle: Sequence[int], answer: Sequence[int]) -> bool:
    """Every row, column and box holds 1 to 9, and every clue is kept."""
    kept = all(
        1 <= digit <= 9 and clue in (0, digit) for clue, digit in zip(puzzle, answer, strict=True)
    )
    return kept and any(solutions(answer))


def generate(clues: int, seed: str) -> tuple[list[int], list[int]]:
    """A puzzle with this many clues and one solution, and that solution."""
    chance = random.Random(seed)
    while True:
        answer = next(solutions([0] * 81, chance))
        puzzle, left = answer.copy(), 81
        for cell in chance.sample(range(81), 81):
            puzzle[cell] = 0
            if _has_rival(puzzle, cell, answer[cell]):
                puzzle[cell] = answer[cell]
            elif (left := left - 1) == clues:
                return puzzle, answer


_PEERS = [[other for other in range(81) if set(_UNITS[other]) & set(units)] for units in _UNITS]


def _has_rival(puzzle: list[int], cell: int, digit: int) -> bool:
    """Whether a solution exists with another digit in this cell."""
    others = set(range(1, 10)) - {digit} - {puzzle[peer] for peer in _PEERS[cell]}
    return any(any(solutions([*puzzle[:cell], other, *puzzle[cell + 1 :]])) for other in others)
