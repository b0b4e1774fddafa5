"""What training changes in its process, and puts back for a program that goes on afterwards."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

import torch


@contextmanager
def restored_afterwards() -> Iterator[None]:
    """The environment, the loggers, the warnings, and torch's generators and global settings."""
    with ExitStack() as restore:
        restore.callback(_set_environment, dict(os.environ))
        restore.enter_context(warnings.catch_warnings())
        for logger in map(logging.getLogger, ("data_pipeline", "pretrain")):
            restore.callback(logger.setLevel, logger.level)
            restore.callback(setattr, logger, "handlers", logger.handlers)
            restore.callback(setattr, logger, "propagate", logger.propagate)
        restore.callback(_set_scheduler, os.sched_getscheduler(0), os.sched_getparam(0))

        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        restore.enter_context(torch.random.fork_rng(devices=gpus))
        if gpus:
            restore.callback(torch.cuda.set_device, torch.cuda.current_device())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def _set_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def _set_scheduler(policy: int, parameter: os.sched_param) -> None:
    # Some sandboxes forbid the call, and then training has not made it either.
    with suppress(OSError):
        os.sched_setscheduler(0, policy, parameter)
