"""Whether a table's first row is its header, or data like the rows under it."""

import re
from collections.abc import Sequence

from data_pipeline.errors import UserError
from data_pipeline.sources.fields import has_usual_name
from data_pipeline.sources.records import ReadOptions, Tally

_NUMBER_OR_GAP = re.compile(
    r"[-+.,\s]*(\d[-+.,\d\s]*(e[-+]?\d+)?|nan|inf(inity)?|n/?a|null|none|#\S+)?\s*", re.I
)
_COLUMN = re.compile(r"column\d+")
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
    # Without names for its columns, only a row that holds a list could be a conversation.
    if options.wants_conversations and not any("[" in cell for cell in first):
        return True
    columns = list(zip(*below, strict=True)) or [()] * len(first)
    # pandas writes its index as a first column without a name.
    if below and not first[0] and list(columns[0]) == list(map(str, range(len(below)))):
        return True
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
    # Single words above sentences may be names of columns, but may as well be short texts.
    if names_numbers and not has_sentence:
        tally.note(
            "header",
            f"the first row of {name} is taken as its header: {', '.join(first)[:60]!r}; "
            "--text-field ends this warning",
        )
        tally.skipped["rows that were taken as headers"] += 1
        return True
    raise UserError(
        f"cannot tell whether the first row of {name} is a header: {', '.join(first)[:60]!r}. If "
        "it is, name the text's column with --text-field; if it is data, give the column's "
        "number, as in --text-field column1"
    )


def are_numbers(column: Sequence[str]) -> bool:
    """With any gaps between them, however those are marked."""
    return all(map(_NUMBER_OR_GAP.fullmatch, column)) and not all(map(_is_word, column))


def _is_word(cell: str) -> bool:
    return "#" in cell or not any(map(str.isdigit, cell))


def _names_numbers(cell: str, column: Sequence[str]) -> bool:
    return are_numbers(column) and not _NUMBER_OR_GAP.fullmatch(cell)
