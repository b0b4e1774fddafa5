"""Setting a process up as one rank: its device, and the group of all ranks.

A job that was given GPUs never falls back to the CPU by itself.
"""

import errno
import json
import logging
import os
import re
import socket
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from threading import Timer
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed.distributed_c10d import _get_default_store
from torch.distributed.rendezvous import rendezvous

from data_pipeline.errors import UserError, first_line
from pretrain.device import DeviceChoice, keep_freed_memory
from pretrain.ranks import Ranks, is_lost_rank
from pretrain.training.launching.launch import (
    LOOPBACK,
    Place,
    export_place,
    is_one_machine,
    port_in_use,
)
from pretrain.training.step.engine import forget_process_group

logger = logging.getLogger(__name__)

# Ranks start within moments of each other, however long they may later wait for a slow one.
RENDEZVOUS_TIMEOUT = timedelta(minutes=5)
QUIET_SECONDS = 10.0

TRAIN_ON_CPU = "--set engine.device=cpu"

_GPU_COUNTS = ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS")
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_GPU_LISTS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS", *_VISIBLE_GPUS)
_EMPTY_LISTS = ("", "-1", "NoDevFiles")


@contextmanager
def process_group(
    place: Place,
    timeout_minutes: float,
    choice: DeviceChoice = "auto",
    cpu_flag: str = TRAIN_ON_CPU,
    *,
    sends_tensors: bool = True,
) -> Iterator[Ranks]:
    """Join the job's ranks. One that stops answering fails the others after the timeout.

    A group that never `sends_tensors` does without NCCL, so its processes may share a GPU.
    """
    timeout = timedelta(minutes=timeout_minutes)
    if dist.is_initialized() and dist.get_world_size() != place.world:
        raise UserError(
            f"this process is in a group of {dist.get_world_size()} ranks, and its launcher has "
            f"named {place.world}; set RANK and WORLD_SIZE, or destroy that group first"
        )
    export_place(place)
    with _naming_lost_ranks():
        store = shared_store(place)
        claim = partial(claim_device, place, choice, cpu_flag)
        device = agree_on_devices(store, place, claim, may_share=not sends_tensors)
        if device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(device.index)
        if device.type == "cpu" and place.world > 1:
            # Under this policy, a thread that wakes does not take the core from a running one.
            # gloo's socket thread otherwise does, and then spins on a lock that the other holds.
            _set_scheduler(os.SCHED_BATCH, os.sched_param(0))
        ranks = Ranks(place.rank, place.world, device, timeout)
        if dist.is_initialized():
            # The caller's own group, which it will also end.
            yield ranks
            return
        store.set_timeout(timeout)
        dist.init_process_group(
            "nccl" if device.type == "cuda" and sends_tensors else "gloo",
            store=PrefixStore("group", store),
            rank=place.rank,
            world_size=place.world,
            timeout=timeout,
        )
        try:
            yield ranks
        except BaseException:
            # With several ranks, a tidy shutdown could wait for one that is gone.
            if place.world == 1:
                _end_group()
            raise
    _end_group()


def _end_group() -> None:
    dist.destroy_process_group()
    forget_process_group()


@contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_lost_rank(error):
            raise
        raise ConnectionError(
            f"another rank has died or stopped answering ({_reason(error)}); look for its own "
            "message, then repeat the command to resume"
        ) from None


def _reason(error: Exception) -> str:
    """Return the first sentence of torch's message, without its place in the source."""
    cause = first_line(error)
    return re.sub(r"^\[.*?\] ", "", cause).partition(". ")[0]


def shared_store(place: Place) -> Store:
    """Return a store that all ranks share, with keys of its own for each call."""
    if place.world == 1:
        return HashStore()
    env = os.environ
    if _is_served_on_loopback(place):
        env["MASTER_ADDR"] = LOOPBACK
    address = f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}"
    awaited = f"all {place.world} ranks to run this command and reach {address}"
    # The other ranks show only errors.
    level = logging.ERROR if place.rank and place.local_rank <= 1 else logging.INFO
    notice = Timer(QUIET_SECONDS, logger.log, [level, f"waiting for {awaited}"])
    notice.start()
    try:
        store = _open_store(place, address)
    except (OSError, dist.DistError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE or "EADDRINUSE" in str(error):
            raise port_in_use() from None
        # Not a UserError: on other nodes, the same command may well start.
        raise ConnectionError(f"gave up waiting for {awaited} ({_reason(error)})") from None
    finally:
        notice.cancel()
    # torchrun keeps its store when it restarts the ranks.
    store = PrefixStore(f"attempt {env.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return PrefixStore(f"call {store.add(f'calls/{place.rank}', 1)}", store)


@cache
def _open_store(place: Place, address: str) -> Store:
    """The store stays open, or a rank that is ahead could connect to it just before it closes."""
    if dist.is_initialized():
        # A group that the caller has made already holds the port.
        return _get_default_store()
    if place.rank == 0 and _is_served_on_loopback(place):
        # torch's server would listen on every address, and it asks nobody who they are. It shares
        # one that this process has on its port already.
        port = int(os.environ["MASTER_PORT"])
        listener = socket.create_server((LOOPBACK, port)).detach()
        _server = TCPStore(
            LOOPBACK, port, is_master=True, multi_tenant=True, master_listen_fd=listener
        )
    joining = rendezvous("env://", place.rank, place.world, timeout=RENDEZVOUS_TIMEOUT)
    store, _, _ = next(joining)
    return store


def _is_served_on_loopback(place: Place) -> bool:
    """torchrun's agent has a server of its own."""
    return is_one_machine(place) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def agree_on_devices(
    store: Store, place: Place, claim: Callable[[], torch.device], *, may_share: bool
) -> torch.device:
    """Claim this rank's device, and raise any rank's error on all. No group exists yet."""
    try:
        device = claim()
        own = {"gpu": gpu_identity(device)}
    except UserError as error:
        own = {"problem": str(error)}
    store.set(f"device/{place.rank}", json.dumps(own))
    everyone = range(place.world)
    answers = list(map(json.loads, store.multi_get([f"device/{rank}" for rank in everyone])))
    store.set(f"heard/{place.rank}", "")
    if place.rank == 0:
        # The store lives in this process, which may be about to exit.
        store.wait([f"heard/{rank}" for rank in everyone])
    if problems := [answer["problem"] for answer in answers if "problem" in answer]:
        raise UserError(min(problems))
    gpus = [answer["gpu"] for answer in answers]
    if any(gpus) and not all(gpus):
        raise UserError("some ranks see a GPU and others do not; give each rank one GPU")
    for rank, gpu in enumerate(gpus):
        if gpu and gpu in gpus[:rank] and not may_share:
            raise UserError(
                f"ranks {gpus.index(gpu)} and {rank} would share one GPU ({gpu}), which NCCL "
                "refuses; start one rank for each GPU, as with equal --ntasks-per-node and "
                "--gpus-per-node"
            )
    return device


def gpu_identity(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    return f"{torch.cuda.get_device_properties(device).uuid} on {socket.gethostname()}"


def claim_device(place: Place, choice: DeviceChoice, cpu_flag: str) -> torch.device:
    """Choose the device and set the process up for it. `cpu_flag` is how a user asks for a CPU."""
    if choice != "cpu" and torch.cuda.is_available():
        return _claim_gpu(place)
    require_promised_gpu(choice, cpu_flag)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_world))
    keep_freed_memory()
    return torch.device("cpu")


def require_promised_gpu(choice: DeviceChoice, cpu_flag: str) -> None:
    if choice == "cpu" or torch.cuda.is_available():
        return
    promise = "a GPU was asked for" if choice == "cuda" else _given_gpus()
    if promise:
        raise UserError(
            f"{promise}, but torch sees no GPU on {socket.gethostname()}: {_likely_cause()}. "
            f"To use the CPU on purpose, pass {cpu_flag}"
        )
    if Path("/dev/nvidia0").exists() and not _hiding_variable():
        logger.warning("this machine has a GPU, but the CPU is used: %s", _likely_cause())


def _claim_gpu(place: Place) -> torch.device:
    visible = torch.cuda.device_count()
    # Some sites show each task only its own GPU.
    index = place.local_rank if visible > 1 else 0
    if index >= visible:
        raise UserError(
            f"local rank {index} has no GPU: {visible} are visible; start one rank a GPU"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _given_gpus() -> str | None:
    env = os.environ
    given = [name for name in _GPU_COUNTS if env.get(name, "0") not in ("", "0")]
    given += [name for name in _GPU_LISTS if env.get(name, "") not in _EMPTY_LISTS]
    # The deepspeed launcher sets CROSS_RANK, and lists even its CPU ranks as visible GPUs.
    if "CROSS_RANK" in env:
        given = [name for name in given if name not in _VISIBLE_GPUS]
    return f"the job was given GPUs ({given[0]}={env[given[0]]})" if given else None


def _hiding_variable() -> str | None:
    return next((name for name in _VISIBLE_GPUS if os.environ.get(name) in _EMPTY_LISTS), None)


def _likely_cause() -> str:
    if name := _hiding_variable():
        return f"{name}={os.environ[name]!r} hides them, so unset it"
    if torch.version.hip:
        return f"torch was built for ROCm {torch.version.hip}, which the driver may not support"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is a CPU build, so install a CUDA build"
    return (
        f"torch {torch.__version__} was built for CUDA {torch.version.cuda}, and the driver is "
        "probably older or not loaded, so install the build for the version that nvidia-smi shows"
    )


@contextmanager
def restored_afterwards() -> Iterator[None]:
    """Put back what training changes in its process, for a program that goes on afterwards."""
    with ExitStack() as restore:
        restore.enter_context(patch.dict(os.environ))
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


def _set_scheduler(policy: int, parameter: os.sched_param) -> None:
    # Some sandboxes forbid the call, which costs only speed.
    with suppress(OSError):
        os.sched_setscheduler(0, policy, parameter)
