"""What both commands do on a terminal: messages and progress on stderr, errors as one line."""

import argparse
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from data_pipeline.errors import UserError

USER_ERROR = 2
_PATH_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


def natural(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number between 0 and 2**63")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def at_most(limit: int, kind: Callable[[str], int]) -> Callable[[str], int]:
    def bounded(text: str) -> int:
        if (number := kind(text)) > limit:
            raise argparse.ArgumentTypeError(f"{number:,} is over the limit of {limit:,}")
        return number

    return bounded


def printable(text: str) -> str:
    """A model's or a corpus's text, with the characters that a terminal would obey spelled out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class _Messages(logging.Handler):
    """Looks stderr up at each message, because a progress bar stands in for it while it runs."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr, flush=True)


def show_messages() -> None:
    for package in ("data_pipeline", "pretrain"):
        logger = logging.getLogger(package)
        logger.handlers = [_Messages()]
        logger.setLevel(logging.INFO)
        logger.propagate = False


def run_command(parser: Parser, arguments: Sequence[str] | None) -> int:
    """Parse, call the chosen `handler`, and return the exit status."""
    show_messages()
    try:
        options = parser.parse_args(arguments)
        return options.handler(options) or 0
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return USER_ERROR
    except BrokenPipeError:
        return 141
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"error: {place}{error.strerror or error}", file=sys.stderr)
        return USER_ERROR if isinstance(error, _PATH_MISTAKES) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


@contextmanager
def progress(
    title: str, total: int, done: int = 0, *, line_seconds: float = 10.0, transient: bool = False
) -> Iterator[Callable[[int, str], None]]:
    """Yields `update(done, note)`: a bar on a terminal, a line now and then in a log."""
    logger = logging.getLogger(__name__)
    if not (sys.stderr.isatty() and logger.isEnabledFor(logging.INFO)):
        last = time.monotonic()

        def line(done: int, note: str) -> None:
            nonlocal last
            if time.monotonic() - last >= line_seconds:
                last = time.monotonic()
                logger.info("%s %d/%d  %s", title, done, total, note)

        yield line
        return

    from rich.console import Console
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(
        *columns, console=Console(stderr=True), refresh_per_second=2, transient=transient
    ) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
