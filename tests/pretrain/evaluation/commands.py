"""Runs a list of `pretrain` commands in one launch: `python commands.py FILE` on every rank."""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

from pretrain.cli.main import main
from tests.ranks import exit_codes, free_port, start_ranks


def run_on_two_processes(commands, folder):
    """Each command is its arguments, and None or a function that is to fail on rank 1.

    Returns, by name, both ranks' status, output and messages.
    """
    path = folder / "commands.json"
    listed = {name: [free_port(), *command] for name, command in commands.items()}
    path.write_text(json.dumps(listed, default=str))
    assert exit_codes(start_ranks(2, __file__, path)) == [0, 0]
    outcomes = [json.loads(path.with_suffix(f".{rank}").read_text()) for rank in (0, 1)]
    return {name: [own[name] for own in outcomes] for name in commands}


def run(port, arguments, failing):
    os.environ["MASTER_PORT"] = str(port)
    with contextlib.ExitStack() as stack:
        if failing and os.environ["RANK"] == "1":
            stack.enter_context(mock.patch(failing, side_effect=_fail_once(failing)))
        out = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        err = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        status = main(list(map(str, arguments)))
    return {"status": status, "out": out.getvalue(), "err": err.getvalue()}


def _fail_once(name):
    real, calls = resolve_name(name), []

    def call(*arguments, **options):
        calls.append(None)
        if len(calls) == 1:
            raise OSError("this node has lost its disk")
        return real(*arguments, **options)

    return call


if __name__ == "__main__":
    file = Path(sys.argv[1])
    found = {name: run(*command) for name, command in json.loads(file.read_text()).items()}
    file.with_suffix(f".{os.environ['RANK']}").write_text(json.dumps(found))
