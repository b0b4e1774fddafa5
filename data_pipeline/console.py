"""What both commands do on a terminal: messages and progress on stderr, errors as one line."""

import argparse
import errno
import logging
import os
import re
import sys
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

from data_pipeline.errors import UserError

logger = logging.getLogger(__name__)

USER_ERROR = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141
_SECONDS_BETWEEN_LINES = 10
_PATH_MISTAKES = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)

Update = Callable[[int, str], None]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")


class Assignments(argparse.Action):
    """An action that gathers a repeatable KEY=VALUE flag into a dictionary."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not (key and equals):
            raise UserError(f"{flag} takes KEY=VALUE, not {text!r}")
        earlier = getattr(namespace, self.dest) or {}
        setattr(namespace, self.dest, earlier | {key: value_of(value)})


def value_of(text: str) -> Any:
    """Return what a flag's VALUE means: TOML if it can be, and otherwise plain text."""
    if text in ("True", "False"):
        return text == "True"
    try:
        return tomllib.loads(f"v = {text}")["v"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return text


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
        number = kind(text)
        if number > limit:
            raise argparse.ArgumentTypeError(f"{number:,} is over the limit of {limit:,}")
        return number

    return bounded


def cores() -> int:
    """Count the cores that this process may use."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return usable or 1


def markdown_text(text: str) -> str:
    """Return the text on one line, and with no sign that Markdown or HTML would act on."""
    escaped = re.sub(r"([\\|*_`\[\]<>&$~@#]|:(?=//)|(?<=www)\.)", r"\\\1", text)
    return re.sub(r"\r\n?|\n", "<br>", escaped)


def printable(text: str) -> str:
    """Return a text with the characters that a terminal would obey spelled out."""

    def spelled_out(found: re.Match[str]) -> str:
        return ascii(found[0]).strip("'")

    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", spelled_out, text)


class _Messages(logging.Handler):
    """A handler that looks stderr up each time, because a progress bar may stand in for it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            print(prefix + self.format(record), file=sys.stderr, flush=True)
        except OSError as error:
            # A log on a full disk must not end the work.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise


def show_messages() -> None:
    for package in ("data_pipeline", "pretrain"):
        package_logger = logging.getLogger(package)
        package_logger.handlers = [_Messages()]
        package_logger.setLevel(logging.INFO)
        package_logger.propagate = False


def run_command(parser: Parser, arguments: Sequence[str] | None) -> int:
    """Parse, call the chosen `handler`, and return the exit status."""
    show_messages()
    try:
        options = parser.parse_args(arguments)
        status = options.handler(options)
        return 0 if status is None else status
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return USER_ERROR
    except BrokenPipeError:
        return _BROKEN_PIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"error: {place}{error.strerror or error}", file=sys.stderr)
        return USER_ERROR if isinstance(error, _PATH_MISTAKES) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _INTERRUPTED


@contextmanager
def progress(title: str, total: int, done: int = 0, *, transient: bool = False) -> Iterator[Update]:
    """Yield `update(done, note)`: a bar on a terminal, a line now and then in a log."""
    if sys.stderr.isatty() and logger.isEnabledFor(logging.INFO):
        with _progress_bar(title, total=total, done=done, transient=transient) as update:
            yield update
    else:
        yield _progress_lines(title, total)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _progress_lines(title: str, total: int) -> Update:
    last = time.monotonic()

    def update(done: int, note: str) -> None:
        nonlocal last
        if time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            logger.info("%s %d/%d  %s", title, done, total, note)

    return update


@contextmanager
def _progress_bar(title: str, *, total: int, done: int, transient: bool) -> Iterator[Update]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, refresh_per_second=2, transient=transient) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        yield lambda done, note: bar.update(task, completed=done, note=note)
