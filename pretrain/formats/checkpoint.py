"""The checkpoint format: whole float32 tensors by name, for any rank count and ZeRO stage."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import safe_open
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.shards import checksum
from data_pipeline.stored import read_versioned, write_json
from pretrain.formats.run_folder import RunFolder, step_folders
from pretrain.row_order import Position

FORMAT_VERSION = 1
INDEX = "checkpoint.json"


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


class Ledger(BaseModel):
    """What a run has spent. `updates` is the steps less the skipped ones."""

    step: int = 0
    updates: int = 0
    flops: int = 0
    executed_flops: int = 0
    # For a loss or gradient that is not finite.
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    val_nll_by_loops: dict[str, float] = {}
    val_nll_by_corpus: dict[str, float] = {}
    # The last validation's other figures, under the keys that the summary gives them.
    validation: dict[str, Any] = {}
    loss_trend: LossTrend = LossTrend()
    windows: dict[str, Window] = {}
    # The loop counts and gradient norms that tell a spike, and the steps that were skipped as such.
    recent_norms: list[tuple[int, float]] = []
    spikes: int = 0
    spikes_in_a_row: int = 0

    @property
    def is_healthy(self) -> bool:
        return self.loss_trend.is_healthy and not self.skipped_in_a_row


class Part(BaseModel):
    file: str
    sha256: str
    tensors: list[str]


class Parent(BaseModel):
    """The checkpoint that a run goes on from. `source` is the recipe's `continue_from`."""

    source: str
    checkpoint: str
    weights_sha256: str
    step: int
    flops: int
    inherited_flops: int
    initial_weights_sha256: str | None
    flops_are_known: bool
    # Equal for parents that differ in their seed alone.
    history: str
    # The keys of the method, the batch or the mixture that were different for earlier steps.
    changed_keys: list[str] = []
    # The rows that its steps read. Unset, all had this run's batch size.
    rows: int | None = None
    # Whether it was past the `loop.begin` that this run has too. A larger budget keeps them on.
    loops_have_begun: bool = False


class Origin(BaseModel):
    """What a run began with, besides its recipe. The summary has it too, but can be lost."""

    data_fingerprint: str
    initial_weights_sha256: str | None
    # Where step 1 would read at the run's batch size. Unset, that is row 0 under its own seed.
    position: Position | None = None
    parent: Parent | None = None
    # Whether its order has the rows whose prompt leaves nothing to score. Unset, it has.
    keeps_unscored_rows: bool = True


class Choices(BaseModel):
    """What a run chose for itself under some `conditions`, such as its devices."""

    conditions: dict[str, Any]
    zero_stage: int
    micro_batch: int
    attention: str
    # Whether each rank summed a step's gradients before ZeRO-2 reduced them.
    reduces_once: bool = False
    # For S = 1, 2... Where it is empty, `micro_batch` serves every step.
    micro_batch_by_loops: list[int] = []


class Budget(BaseModel):
    """Of the run that saved a checkpoint, under the keys that its summary has too."""

    planned_steps: int
    inherited_flops: int
    flops_are_known: bool = True


class Index(BaseModel):
    """The `origin` or the `budget` is unknown only in an old checkpoint whose summary is lost."""

    format_version: int = FORMAT_VERSION
    ledger: Ledger
    parts: list[Part]
    origin: Origin | None = None
    choices: Choices | None = None
    budget: Budget | None = None
    # The share of the budget for which this checkpoint is kept for good.
    branch_point: float | None = None

    @property
    def weights_sha256(self) -> str:
        """Names the checkpoint as a model."""
        return fingerprint([part.sha256 for part in self.parts])


class Checkpoint:
    def __init__(self, folder: Path, index: Index) -> None:
        self.folder = folder
        self.index = index
        self.ledger = index.ledger
        self._files = {key: part.file for part in index.parts for key in part.tensors}
        self._open = cache(lambda file: safe_open(folder / file, "pt"))

    def hold_open(self) -> None:
        """The tensors can then be read even if the checkpoint is deleted."""
        for part in self.index.parts:
            self._open(part.file)

    def has(self, prefix: str) -> bool:
        """A part of the state, such as "target", or one tensor of it."""
        return any(key.startswith(prefix) for key in self._files)

    def tensor(self, part: str, name: str) -> Tensor:
        """Mapped from the file, so a rank reads only the pages of its own share."""
        key = f"{part}/{name}"
        return self._open(self._files[key]).get_tensor(key)


def committed(root: Path) -> list[Path]:
    """Newest first."""
    return step_folders(root)[::-1]


def read_index(folder: Path) -> Index:
    content: dict[str, Any] = read_versioned(folder / INDEX, "checkpoint", FORMAT_VERSION)
    if content.pop("checksum", None) != fingerprint(content):
        raise UserError(f"{folder / INDEX} has been altered")
    return _up_to_date(Index.model_validate(content), folder)


def readable_indices(folders: Iterable[Path]) -> Iterator[tuple[Path, Index]]:
    """Without the checkpoints that are damaged, or have just been pruned."""
    for folder in folders:
        with suppress(UserError, FileNotFoundError):
            yield folder, read_index(folder)


def _up_to_date(index: Index, folder: Path) -> Index:
    """Up to version 0.2.0 only the run's summary had the budget, and in 0.1.0 the origin too."""
    if index.budget is not None:
        return index
    for run in filter(None, (RunFolder.holding(folder), RunFolder(folder))):
        summary = run.readable_summary()
        with suppress(ValidationError):
            origin = Origin.model_validate(summary)
            budget = Budget.model_validate(summary)
            return index.model_copy(update={"origin": origin, "budget": budget})
    return index


def write_index(folder: Path, index: Index) -> None:
    content = index.model_dump()
    write_json(folder / INDEX, content | {"checksum": fingerprint(content)})


def verified_index(folder: Path, rank: int = 0, world: int = 1) -> Index:
    """The index, after checking this rank's share of the parts."""
    index = read_index(folder)
    for part in index.parts[rank::world]:
        if checksum(folder / part.file) != part.sha256:
            raise UserError(f"{folder / part.file} does not match its checksum")
    return index
