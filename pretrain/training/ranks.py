"""The process group, and the few things that ranks do together outside DeepSpeed."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from data_pipeline.errors import UserError
from pretrain.device import keep_freed_memory
from pretrain.training.launch import Place, export_place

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

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result. An expected error on one rank is raised on all, so none waits."""
        outcome: Any
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = error
        outcomes = [outcome] * self.world
        if self.world > 1:
            dist.all_gather_object(outcomes, outcome)
        for found in outcomes:
            if isinstance(found, Exception):
                raise found
        return outcomes

    def on_main(self, action: Callable[[], T]) -> T:
        """Do it on rank 0, and give every rank the result."""
        results: list[Any] = self.each(action if self.main else lambda: None)
        return results[0]


@contextmanager
def process_group(place: Place, timeout_minutes: float) -> Iterator[Ranks]:
    """A rank that stops answering fails the others after the timeout, instead of hanging them."""
    device, timeout = _device(place), timedelta(minutes=timeout_minutes)
    export_place(place if device.type == "cpu" else replace(place, local_rank=device.index))
    if not dist.is_initialized():
        alone = {"store": dist.HashStore()} if place.world == 1 else {}  # type: ignore[attr-defined]
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            rank=place.rank,
            world_size=place.world,
            timeout=timeout,
            **alone,  # type: ignore[arg-type]
        )
        if place.world == 1:
            # DeepSpeed remembers the group, so a process that trains again must keep it.
            atexit.register(dist.destroy_process_group)
    yield Ranks(place.rank, place.world, device, timeout)
    # After an error the process just ends: a tidy shutdown could wait for a rank that is gone.
    if place.world > 1:
        dist.destroy_process_group()


def _device(place: Place) -> torch.device:
    if not torch.cuda.is_available():
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // place.local_world))
        keep_freed_memory()
        return torch.device("cpu")
    visible = torch.cuda.device_count()
    # Some sites show each task only its own GPU.
    index = place.local_rank if visible > 1 else 0
    if index >= visible:
        raise UserError(
            f"local rank {index} has no GPU: {visible} are visible; start one rank a GPU"
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
