"""Saving checkpoints in the background, one at a time.

1. The ranks copy the state to their hosts. Only this holds the training up.
2. Each rank's thread writes and hashes its parts, in a hidden folder with a fresh name. A node
   with a stale NFS handle to an earlier folder therefore cannot write into that one.
3. Rank 0's thread sees every part, renames the folder, and sees every part again. Only then does
   it delete older checkpoints.

The threads make no collective call. The ranks agree between steps that a phase is over.
"""

import logging
import os
import shutil
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from data_pipeline.shards import checksum
from data_pipeline.stored import flush_to_disk
from pretrain.formats.checkpoint import Index, Ledger, Part, readable_indices, write_index
from pretrain.formats.model_folder import save_tensors
from pretrain.formats.run_folder import committed, step_name
from pretrain.recipe.schema import CheckpointSettings
from pretrain.training.step.partition import Partition, Sharded

logger = logging.getLogger(__name__)

PART_ELEMENTS = 2**28
# The parts of about 1 GiB that may wait in a rank's host memory. On a CPU, training needs it.
_PARTS_HELD = {"cuda": 8, "cpu": 1}

MOST_FAILURES_IN_A_ROW = 3


class _Written(NamedTuple):
    part: Part
    size: int


@dataclass
class _Save:
    """`index` has no parts yet. `commit` exists once all ranks have written theirs."""

    index: Index
    folder: Path
    writes: list[Future[_Written]] = field(default_factory=list)
    commit: Future[None] | None = None


@dataclass
class Saver:
    """All ranks make the same calls. A failed save raises OSError on all, and harms no other.

    `complete(folder, index)` runs on rank 0 just before the commit, and may add files.
    """

    root: Path
    partition: Partition
    keep: int
    complete: Callable[[Path, Index], None]

    def __post_init__(self) -> None:
        self._ranks = self.partition.ranks
        self._thread = ThreadPoolExecutor(1, "save")
        self._save: _Save | None = None

    @property
    def busy(self) -> bool:
        return self._save is not None

    def begin(self, index: Index, state: Mapping[str, Sharded]) -> None:
        """Copy the state and start writing it. Once this returns, the state may change."""
        assert self._save is None
        ranks = self._ranks
        name = ranks.on_main(lambda: f".partial-{index.ledger.step}-{uuid.uuid4().hex}")
        save = _Save(index, self.root / name)
        self._save = save
        groups = _group_into_parts(state, self.partition)
        most_held = _PARTS_HELD[ranks.device.type]
        for first in range(0, len(groups), ranks.world):
            if len(save.writes) >= most_held:
                futures.wait([save.writes[-most_held]])
            tensors = {}
            for writer, keys in enumerate(groups[first : first + ranks.world]):
                sharded = [(state[part], weight) for part, weight in keys]
                for place, tensor in enumerate(self.partition.gather(sharded, to=writer)):
                    tensors["/".join(keys[place])] = tensor
            # After the collectives, so that all ranks copy at the same time.
            tensors = {key: tensor.cpu() for key, tensor in tensors.items()}
            if tensors:
                path = save.folder / f"part-{first + ranks.rank:05d}.safetensors"
                save.writes.append(self._thread.submit(_write_part, path, tensors))

    def advance(self, *, wait: bool) -> Index | None:
        """Move the save on, with `wait` to its end, and return its index once it is committed."""
        save = self._save
        if save is None:
            return None
        try:
            if save.commit is None:
                if not (wait or self._all_done(all(write.done() for write in save.writes))):
                    return None
                by_rank = self._ranks.each(lambda: [write.result() for write in save.writes])
                written = [each for own in by_rank for each in own]
                save.commit = self._thread.submit(self._commit, save, written)
            if not (wait or self._all_done(save.commit.done())):
                return None
            self._ranks.each(save.commit.result)
        except OSError as error:
            self._save = None
            futures.wait(save.writes)
            # No rank may still be writing when the folder goes.
            self._ranks.each(lambda: None)
            self._ranks.on_main(self._remove_leftovers)
            raise OSError(f"step {save.index.ledger.step} was not saved: {error}") from None
        self._save = None
        return save.index

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _all_done(self, done_here: bool) -> bool:
        return self._ranks.sum([done_here])[0] == self._ranks.world

    def _commit(self, save: _Save, written: list[_Written]) -> None:
        if not self._ranks.main:
            return
        written.sort(key=lambda each: each.part.file)
        index = save.index.model_copy(update={"parts": [each.part for each in written]})
        write_index(save.folder, index)
        self.complete(save.folder, index)
        _require_parts(save.folder, written)
        final = save.folder.rename(self.root / step_name(index.ledger.step))
        try:
            flush_to_disk(self.root)
            _require_parts(final, written)
        except OSError:
            _hide(final)
            raise
        for old in _superseded(self.root, self.keep):
            _hide(old)
        self._remove_leftovers()

    def _remove_leftovers(self) -> None:
        """Remove killed jobs' too. NFS may refuse while a file is open; the next save retries."""
        for folder in self.root.glob(".partial*"):
            shutil.rmtree(folder, ignore_errors=True)


def _write_part(path: Path, tensors: dict[str, Tensor]) -> _Written:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_tensors(path, tensors)
    part = Part(file=path.name, sha256=checksum(path), tensors=list(tensors))
    tensors.clear()
    return _Written(part, path.stat().st_size)


def _require_parts(folder: Path, written: list[_Written]) -> None:
    for part, size in written:
        # Opening a file makes NFS ask the server, where stat may answer from its cache.
        with (folder / part.file).open("rb") as file:
            found = os.fstat(file.fileno()).st_size
        if found != size:
            raise OSError(f"{folder / part.file} has {found:,} of its {size:,} bytes")


def _superseded(root: Path, keep: int) -> list[Path]:
    """Return all checkpoints but the newest, the branch points, and the last healthy one."""
    folders = committed(root)
    indices = dict(readable_indices(folders))
    branch_points = [folder for folder in indices if indices[folder].branch_point is not None]
    last_healthy = [folder for folder in indices if indices[folder].ledger.is_healthy][:1]
    passing = [folder for folder in folders if folder not in branch_points]
    return [folder for folder in passing[keep:] if folder not in last_healthy]


def _hide(checkpoint: Path) -> None:
    """Rename it before it is deleted, so that a kill leaves no half checkpoint in sight."""
    checkpoint.rename(checkpoint.with_name(f".partial-old-{uuid.uuid4().hex}"))


def _group_into_parts(
    state: Mapping[str, Sharded], partition: Partition
) -> list[list[tuple[str, str]]]:
    """Make about one part a rank, small enough that writing it needs little memory."""
    total = len(state) * sum(shape.numel() for shape in partition.shapes.values())
    limit = min(PART_ELEMENTS, total / partition.ranks.world)
    groups: list[list[tuple[str, str]]] = []
    size = limit
    for part in state:
        for name, shape in partition.shapes.items():
            if size >= limit:
                groups.append([])
                size = 0
            groups[-1].append((part, name))
            size += shape.numel()
    return groups


@dataclass
class SaveSchedule:
    """When a run saves, and saves again after a failure. `index()` describes the run as it is."""

    saver: Saver
    settings: CheckpointSettings
    index: Callable[[], Index]
    state: Mapping[str, Sharded]
    on_saved: Callable[[Ledger], None]

    def __post_init__(self) -> None:
        self._saved_step = self.index().ledger.step
        self._begun_at = time.monotonic()
        self._failures = 0

    def is_overdue(self) -> bool:
        """Ask this rank's clock, with which the others need not agree."""
        interval = 60 * self.settings.every_minutes
        return interval > 0 and time.monotonic() - self._begun_at >= interval

    def after_step(self, number: int, *, overdue: bool) -> None:
        every = self.settings.every_steps
        due = overdue or (every > 0 and number % every == 0)
        self._advance(wait=due)
        must_retry = self._failures > 0 and not self.saver.busy
        if (due or must_retry) and number != self._saved_step:
            self._begin()

    def wait(self) -> None:
        """Wait for the save in flight."""
        self._advance(wait=True)

    def save_now(self) -> None:
        """Return once the present state is in a committed checkpoint."""
        self.wait()
        while self._saved_step != self.index().ledger.step:
            self._begin()
            self.wait()

    def _begin(self) -> None:
        self.saver.begin(self.index(), self.state)
        self._begun_at = time.monotonic()

    def _advance(self, *, wait: bool) -> None:
        try:
            saved = self.saver.advance(wait=wait)
        except OSError as error:
            self._failures += 1
            if self._failures >= MOST_FAILURES_IN_A_ROW:
                raise
            logger.warning("%s. The earlier checkpoints are kept, and it is tried again", error)
            return
        if saved is not None:
            self._failures = 0
            self._saved_step = saved.ledger.step
            self.on_saved(saved.ledger)
