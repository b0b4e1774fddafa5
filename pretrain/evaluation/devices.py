"""Work split over the processes that accelerate, torchrun or srun started."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather_object

from pretrain.device import keep_freed_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


class Devices:
    def __init__(self) -> None:
        self._state = PartialState(cpu=not torch.cuda.is_available())
        if not torch.cuda.is_available():
            keep_freed_memory()
        self.main: bool = self._state.is_main_process
        self.device: torch.device = (
            self._state.device if torch.cuda.is_available() else torch.device("cpu")
        )

    def map(
        self, work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], batch: int
    ) -> list[Result]:
        """`work` on batches of the items. Every process gets all results, in the items' order."""
        with self._state.split_between_processes(list(items)) as share:
            # With fewer items than processes, accelerate hands the last item to the spare ones.
            own = share if self._state.process_index < len(items) else []
            results = [r for i in range(0, len(own), batch) for r in work(own[i : i + batch])]
        return list(gather_object(results))
