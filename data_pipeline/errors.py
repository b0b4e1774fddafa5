"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An error with a cause and a remedy. Commands print no traceback for it, and exit with 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """Return the error for a name that does not exist, with the nearest one that does."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(names)}"
    return UserError(f"unknown {kind} {name!r}; {advice}")


def first_line(error: BaseException) -> str:
    """Return the cause from a library's message, which may go on for pages."""
    return str(error).strip().partition("\n")[0]
