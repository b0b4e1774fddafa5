"""The checkpoint format: whole float32 tensors by name, for any rank count and ZeRO stage."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import safe_open
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import fingerprint
from pretrain.formats.record import RunRecord
from pretrain.formats.run_folder import FORMAT_VERSION, INDEX, read_checksummed, write_checksummed

# A smaller rise of the validation NLL may be chance.
OVERFIT_NATS = 0.02


class LossTrend(BaseModel):
    """The training loss of a run's own steps: its moving average, and the lowest that has been."""

    steps: int = 0
    average: float = 0.0
    lowest: float = 0.0
    steps_far_above: int = 0
    is_healthy: bool = True
    # The last step's loss, and the variance of single steps about the trend.
    last: float | None = None
    variance: float = 0.0
    # The validation NLL from when the run was last healthy.
    held_out_nll: float | None = None


class Window(BaseModel):
    """The finite values of one figure, over the steps since the last line of metrics."""

    count: int = 0
    total: float = 0.0
    largest: float | None = None

    def after(self, value: float) -> "Window":
        if not math.isfinite(value):
            return self
        largest = value if self.largest is None else max(self.largest, value)
        return Window(count=self.count + 1, total=self.total + value, largest=largest)

    def figures(self, name: str) -> dict[str, float | None]:
        mean = self.total / self.count if self.count else None
        return {f"{name}_mean": mean, f"{name}_max": self.largest}


class PastValidation(BaseModel):
    """One validation of a run that repeats its data. `train_nll` scores training rows alike."""

    step: int
    epochs: float
    val_nll: float
    train_nll: float
    block_nlls_by_loops: dict[str, list[float]]


class Ledger(BaseModel):
    """What a run has spent. `updates` is the steps less the skipped ones."""

    step: int = 0
    updates: int = 0
    flops: int = 0
    executed_flops: int = 0
    # The steps in a row that had a loss or gradient that is not finite.
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    val_nll_by_loops: dict[str, float] = {}
    val_nll_by_corpus: dict[str, float] = {}
    # The last validation's other figures, under the keys that the summary gives them.
    validation: dict[str, Any] = {}
    past_validations: list[PastValidation] = []
    loss_trend: LossTrend = LossTrend()
    windows: dict[str, Window] = {}
    # The loop counts and gradient norms that tell a spike, and the steps that were skipped as such.
    recent_norms: list[tuple[int, float]] = []
    spikes: int = 0
    spikes_in_a_row: int = 0

    @property
    def is_healthy(self) -> bool:
        return self.loss_trend.is_healthy and not self.skipped_in_a_row

    @property
    def has_overfit(self) -> bool:
        """Whether the validation NLL has risen since its lowest, while the training rows' fell.

        In a divergence or a collapse, both rise.
        """
        if not self.past_validations:
            return False
        best = min(self.past_validations, key=lambda each: each.val_nll)
        last = self.past_validations[-1]
        return last.val_nll > best.val_nll + OVERFIT_NATS and last.train_nll < best.train_nll


class Part(BaseModel):
    file: str
    sha256: str
    tensors: list[str]


class Choices(BaseModel):
    """What a run chose for itself under some `conditions`, such as its devices."""

    conditions: dict[str, Any]
    zero_stage: int
    micro_batch: int
    attention: str
    # Whether each rank summed a step's gradients before ZeRO-2 reduced them.
    reduces_once: bool = False
    # The micro-batch for S = 1, 2... Where it is empty, `micro_batch` serves every step.
    micro_batch_by_loops: list[int] = []


class Index(BaseModel):
    """The content of checkpoint.json. `read_record` finds the `record` if that is unset."""

    format_version: int = FORMAT_VERSION
    ledger: Ledger
    parts: list[Part]
    record: RunRecord | None = None
    choices: Choices | None = None
    # The share of the budget for which this checkpoint is kept for good.
    branch_point: float | None = None

    @property
    def weights_sha256(self) -> str:
        """The hash that names the checkpoint as a model."""
        return fingerprint([part.sha256 for part in self.parts])


class Checkpoint:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.index = index
        self.ledger = index.ledger
        self._files = {key: part.file for part in index.parts for key in part.tensors}
        self._open = cache(lambda file: safe_open(folder / file, "pt"))

    def hold_open(self) -> None:
        """Open every part, so that its tensors can be read even if the checkpoint is deleted."""
        for part in self.index.parts:
            self._open(part.file)

    def has(self, prefix: str) -> bool:
        """Say whether it holds a part of the state, such as "target", or one tensor of it."""
        return any(key.startswith(prefix) for key in self._files)

    def tensor(self, part: str, name: str) -> Tensor:
        """Map a tensor from its file, so a rank reads only the pages of its own share."""
        key = f"{part}/{name}"
        return self._open(self._files[key]).get_tensor(key)


def read_index(folder: Path) -> Index:
    return Index.model_validate(read_checksummed(folder / INDEX, "checkpoint"))


def readable_indices(folders: Iterable[Path]) -> Iterator[tuple[Path, Index]]:
    """Yield each checkpoint with its index, unless it is damaged or has just been pruned."""
    for folder in folders:
        with suppress(UserError, FileNotFoundError):
            yield folder, read_index(folder)


def write_index(folder: Path, index: Index) -> None:
    write_checksummed(folder / INDEX, index.model_dump())


def verified_index(folder: Path, rank: int = 0, world: int = 1) -> Index:
    """Return the index, after checking this rank's share of the parts."""
    index = read_index(folder)
    for part in index.parts[rank::world]:
        if checksum(folder / part.file) != part.sha256:
            raise UserError(f"{folder / part.file} does not match its checksum")
    return index
