"""The few things that the processes of a run, or of an evaluation, do together."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from data_pipeline.errors import UserError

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

    def exchange(self, outcome: T | Exception) -> list[T]:
        """Each rank sends a value or an error. The first error is raised on all, so none waits."""
        values = []
        for found in self.gather(outcome):
            if isinstance(found, Exception):
                raise found
            values.append(found)
        return values

    def each(self, action: Callable[[], T]) -> list[T]:
        """Every rank's result, unless one of them meets an expected error."""
        outcome: T | Exception
        try:
            outcome = action()
        except (UserError, OSError) as error:
            outcome = error
        return self.exchange(outcome)

    def on_main(self, action: Callable[[], T]) -> T:
        """Do it on rank 0, and give every rank the result."""
        results: list[Any] = self.each(action if self.main else lambda: None)
        return results[0]


def is_lost_rank(error: Exception) -> bool:
    """Only the text tells: gloo's errors name its source files, and NCCL's have one class."""
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    return any(sign in str(error) for sign in ("gloo/transport", "ncclRemoteError"))
