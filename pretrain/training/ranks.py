"""The process group, and the few things that ranks do together outside DeepSpeed."""

import atexit
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from data_pipeline.errors import UserError
from pretrain.device import DeviceChoice
from pretrain.training.device_choice import TRAIN_ON_CPU, claim_device
from pretrain.training.launch import Place, export_place
from pretrain.training.meeting import agree_on_devices, meet

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    rank: int
    world: int
    device: torch.device
    timeout: timedelta

    @property
    def main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.world == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        values = [value] * self.world
        if self.world > 1:
            dist.all_gather_object(values, value)
        return values

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. An expected error on one rank is raised on all, so none waits."""
        outcome: Any
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = self.gather(outcome)
        for found in outcomes:
            if isinstance(found, Exception):
                raise found
        return outcomes

    def on_main(self, action: Callable[[], T]) -> T:
        """Do it on rank 0, and give every rank the result."""
        results: list[Any] = self.each(action if self.main else lambda: None)
        return results[0]


@contextmanager
def process_group(
    place: Place,
    timeout_minutes: float,
    choice: DeviceChoice = "auto",
    cpu_flag: str = TRAIN_ON_CPU,
    *,
    sends_tensors: bool = True,
) -> Iterator[Ranks]:
    """A rank that stops answering fails the others after the timeout, instead of hanging them.

    A group that never `sends_tensors` does without NCCL, so its processes may share a GPU.
    """
    timeout = timedelta(minutes=timeout_minutes)
    export_place(place)
    with _naming_lost_ranks():
        store = meet(place, timeout)
        claim = partial(claim_device, place, choice, cpu_flag)
        device = agree_on_devices(store, place, claim, may_share=not sends_tensors)
        if device.type == "cuda":
            os.environ["LOCAL_RANK"] = str(device.index)
        if device.type == "cpu" and place.world > 1:
            _let_threads_finish()
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if device.type == "cuda" and sends_tensors else "gloo",
                store=PrefixStore("group", store),
                rank=place.rank,
                world_size=place.world,
                timeout=timeout,
            )
            if place.world == 1:
                # DeepSpeed remembers the group, so a process that trains again must keep it.
                atexit.register(dist.destroy_process_group)
        yield Ranks(place.rank, place.world, device, timeout)
    # After an error the process just ends: a tidy shutdown could wait for a rank that is gone.
    if place.world > 1:
        dist.destroy_process_group()


def _let_threads_finish() -> None:
    """Under the batch policy, a thread that wakes does not take the core from a running one.

    gloo's socket thread otherwise does, and then spins on a lock that the other still holds.
    Some sandboxes forbid the call, which costs only speed.
    """
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _is_lost_rank(error: RuntimeError) -> bool:
    """Only the text tells: gloo's errors name its source files, and NCCL's have one class."""
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return any(sign in str(error) for sign in ("gloo/transport", "ncclRemoteError"))


@contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_lost_rank(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        reason = re.sub(r"^\[.*?\] ", "", first_line).partition(". ")[0]
        raise ConnectionError(
            f"another rank has died or stopped answering ({reason}); look for its own message, "
            "then repeat the command to resume"
        ) from None
