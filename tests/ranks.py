"""Ranks as real processes. They are forked from a server that has already imported torch."""

import gc
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
from multiprocessing.connection import Connection

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pretrain.training.start", "torch._dynamo", "pytest"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Forked:
    """What the tests use of `subprocess.Popen`, for `python -m MODULE ...` or `python FILE ...`."""

    def __init__(self, command, env, cwd=".", stdout=None, stderr=None, text=False):
        self.stdout, out = self._stream(stdout, text, inherited=1)
        self.stderr, err = self._stream(stderr, text, inherited=2)
        arguments = (command[1:], env, os.path.abspath(cwd), out, err)
        self._process = _FORKS.Process(target=_run, args=arguments)
        with out, err:
            self._process.start()
        self.pid = self._process.pid
        self.kill = self._process.kill

    @staticmethod
    def _stream(choice, text, inherited):
        """Our end, if there is one, and the process's."""
        ours = None
        if choice == subprocess.PIPE:
            reading, theirs = os.pipe()
            ours = os.fdopen(reading, "r" if text else "rb")
        else:
            theirs = os.dup(inherited)
        return ours, Connection(theirs, readable=False)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def poll(self):
        return self._process.exitcode

    def wait(self, seconds=None):
        self._process.join(seconds)
        assert self.poll() is not None, "gave up waiting"
        return self.poll()


def _run(arguments, environment, folder, out, err):
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.dup2(out.fileno(), 1)
    os.dup2(err.fileno(), 2)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


def start_ranks(world, *arguments, afresh=False, **options):
    """Start `python ARGUMENTS` once for each rank, as a launcher would.

    `afresh` starts a new interpreter, for a test of the start-up itself.
    """
    shared = os.environ | {
        "WORLD_SIZE": str(world),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    start = subprocess.Popen if afresh else Forked
    return [
        start(
            [sys.executable, *map(str, arguments)],
            env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            **options,
        )
        for rank in range(world)
    ]


def exit_codes(processes, seconds=600):
    try:
        return [process.wait(seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()
