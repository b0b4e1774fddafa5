"""A flag that would change nothing is refused, since its user believes that it does."""

import argparse
from collections.abc import Callable, Container

from data_pipeline.errors import UserError


def given_flags(
    options: argparse.Namespace, add_flags: Callable[[argparse.ArgumentParser], None]
) -> dict[str, str]:
    """The spelling of each flag that has another value than its default, by its name."""
    parser = argparse.ArgumentParser(add_help=False)
    add_flags(parser)
    return {
        action.dest: action.option_strings[0]
        for action in parser._actions
        if action.option_strings and getattr(options, action.dest) != action.default
    }


def refuse_unused(given: dict[str, str], used: Container[str], *, user: str) -> None:
    """`user` is the task or the action that reads only the flags `used`."""
    if unused := [flag for name, flag in given.items() if name not in used]:
        those = "it" if len(unused) == 1 else "them"
        raise UserError(f"{user} would ignore {' and '.join(unused)}; leave {those} out")
