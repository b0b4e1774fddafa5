"""How the ranks find each other and settle their devices, before any process group exists."""

import errno
import json
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore
from torch.distributed.distributed_c10d import _get_default_store

from data_pipeline.errors import UserError
from pretrain.training.launching.launch import LOOPBACK, Place, is_one_machine, port_in_use

logger = logging.getLogger(__name__)

# Ranks start within moments of each other, however long they may later wait for a slow one.
MEETING_SECONDS = 300.0
QUIET_SECONDS = 10.0
_PAUSE_SECONDS = 0.02
# By the place and the address. A store that closed could not tell a rank which is already waiting
# for the next meeting that it has found the old one.
_stores: dict[tuple[Place, str, str], Store] = {}


def meet(place: Place, timeout: timedelta) -> Store:
    """Returns once every rank is there."""
    if place.world == 1:
        return HashStore()
    wait = _Wait(place, seconds=min(MEETING_SECONDS, timeout.total_seconds()))
    key = place, os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if key not in _stores:
        # A group that the caller has made already holds the port.
        _stores[key] = (
            _get_default_store() if dist.is_initialized() else _open_store(place, wait, timeout)
        )
    number = _stores[key].add(f"meetings/{place.rank}", 1)
    store = PrefixStore(f"meeting {number}", _stores[key])
    store.set_timeout(timeout)
    store.add("arrived", 1)
    while (arrived := store.add("arrived", 0)) < place.world:
        wait.pause(f"{place.world - arrived} of {place.world} ranks", says_so=place.rank == 0)
    return store


@dataclass
class _Wait:
    place: Place
    seconds: float
    start: float = field(default_factory=time.monotonic)
    has_said: bool = False

    def pause(self, missing: str, *, says_so: bool) -> None:
        waited = time.monotonic() - self.start
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        if waited > self.seconds:
            # Not a UserError: on other nodes, the same command may well start.
            raise ConnectionError(
                f"gave up waiting for {missing} at {address} after {waited:.0f} s; every one of "
                f"the {self.place.world} ranks must run this command, and reach that address"
            )
        if waited > QUIET_SECONDS and says_so and not self.has_said:
            self.has_said = True
            # The other ranks show only errors.
            level = logging.INFO if self.place.rank == 0 else logging.ERROR
            logger.log(
                level, "waiting for %s at %s, for up to %.0f s", missing, address, self.seconds
            )
        time.sleep(_PAUSE_SECONDS if waited < QUIET_SECONDS else 1)


def _open_store(place: Place, wait: _Wait, timeout: timedelta) -> Store:
    env = os.environ
    port = int(env["MASTER_PORT"])
    if env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun has opened the store, and keeps it when it restarts the ranks.
        store = TCPStore(env["MASTER_ADDR"], port, timeout=timeout)
        return PrefixStore(f"attempt {env.get('TORCHELASTIC_RESTART_COUNT')}", store)
    host = LOOPBACK if is_one_machine(place) else env["MASTER_ADDR"]
    if place.rank == 0:
        return _serve(host, port, timeout)
    while not _answers(host, port):
        wait.pause(f"rank 0 of {place.world} ranks", says_so=place.local_rank <= 1)
    return TCPStore(host, port, timeout=timeout)


def _serve(host: str, port: int, timeout: timedelta) -> Store:
    """By itself, torch's store would listen on every address. It asks nobody who they are."""
    try:
        listener = socket.create_server((host, port)).detach() if host == LOOPBACK else None
        return TCPStore(
            host,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            # The caller may open a group of its own on this port afterwards.
            multi_tenant=True,
            master_listen_fd=listener,
        )
    except (OSError, dist.DistNetworkError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE or "EADDRINUSE" in str(error):
            raise port_in_use() from None
        raise


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def agree_on_devices(
    store: Store, place: Place, claim: Callable[[], torch.device], *, may_share: bool
) -> torch.device:
    """One node without its GPUs is every rank's error. No group could carry that news."""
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
