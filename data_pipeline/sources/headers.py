"""Whether a table's first row is its header, or data like the rows under it."""

import re
from collections.abc import Sequence

from data_pipeline.errors import UserError
from data_pipeline.sources.fields import has_usual_name
from data_pipeline.sources.records import ReadOptions, Tally

NUMBER = re.compile(r"[-+.,\d\s]*")
_NUMBER_OR_GAP = re.compile(r"[-+.,\s]*(\d[-+.,\d\s]*|nan|inf\w*|n/?a|null|none|#\S+)\s*", re.I)
_COLUMN = re.compile(r"column\d+")
_IDENTIFIER = re.compile(r"\s*[\w.-]*\w\s*|\s*")
_PROSE = re.compile(r".*[^\W\d][.!?…][\"'”’)]?\s*|\s*(\S+\s+){4,}\S+\s*", re.DOTALL)


def numbered_columns(count: int) -> list[str]:
    """What `--text-field` calls the columns of a table without a header."""
    return [f"column{number}" for number in range(1, count + 1)]


def is_header(
    name: str, first: list[str], below: Sequence[list[str]], options: ReadOptions, tally: Tally
) -> bool:
    """`below` is a sample of the other rows. Where they do not tell, the user is asked."""
    if asked := options.asked_fields:
        headings = {cell.strip().casefold() for cell in first}
        return not all(_COLUMN.fullmatch(field) and field not in headings for field in asked)
    if any(map(has_usual_name, first)):
        return True
    columns = list(zip(*below, strict=True)) or [()] * len(first)
    pairs = list(zip(first, columns, strict=True))
    names_numbers = any(_names_numbers(cell, column) for cell, column in pairs)
    has_sentence = any(map(_PROSE.fullmatch, first))
    if has_sentence and not names_numbers:
        tally.note(
            "header",
            f"{name} has no header, so its first row is read as text; if that row does name the "
            "columns, choose one with --text-field",
        )
        return False
    has_number = any(_NUMBER_OR_GAP.fullmatch(cell) and _are_numbers(own) for cell, own in pairs)
    is_all_words = all(map(_IDENTIFIER.fullmatch, first)) and not has_number
    stands_out = any(_is_unlike(cell, column) for cell, column in pairs)
    if not has_sentence and (names_numbers or (is_all_words and stands_out)):
        tally.note(
            "header",
            f"the first row of {name} is taken as its header: {', '.join(first)[:60]!r}; "
            "--text-field ends this warning",
        )
        return True
    raise UserError(
        f"cannot tell whether the first row of {name} is a header: {', '.join(first)[:60]!r}. If "
        "it is, name the text's column with --text-field; if it is data, give the column's "
        "number, as in --text-field column1"
    )


def _are_numbers(column: Sequence[str]) -> bool:
    return any(map(str.strip, column)) and all(map(NUMBER.fullmatch, column))


def _names_numbers(cell: str, column: Sequence[str]) -> bool:
    return _are_numbers(column) and not (NUMBER.fullmatch(cell) or _NUMBER_OR_GAP.fullmatch(cell))


def _is_unlike(cell: str, column: Sequence[str]) -> bool:
    """Hardly any cell under it is a single word. A table with one row is only its header."""
    words = sum(bool(each.strip() and _IDENTIFIER.fullmatch(each)) for each in column)
    return bool(cell.strip()) and words <= len(column) / 10
