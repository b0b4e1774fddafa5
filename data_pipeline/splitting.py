"""Which inputs are for training, which are held out, and which are divided by content."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.sources.discovery import find_sources, listed, refuse_unnamed_records
from data_pipeline.sources.records import ReadOptions, Source, Tally
from data_pipeline.sources.split_names import IGNORE_THEM, marked_splits

logger = logging.getLogger(__name__)

SMALL_CORPUS_BYTES = 100 * 10**6


@dataclass(frozen=True)
class SplitFlags:
    """The flags of `data-pipeline prepare` that choose the validation split."""

    val_fraction: float | None = None
    val_last: int | None = None
    validation: Sequence[str | Path] = ()
    split_names: bool = True

    def __post_init__(self) -> None:
        if self._given > 1:
            raise UserError("give only one of --val-fraction, --val-last and --validation")
        if self.val_fraction is not None and not 0 <= self.val_fraction <= 1:
            raise UserError(f"--val-fraction must lie between 0 and 1, not {self.val_fraction}")
        if self.val_last is not None and self.val_last < 1:
            raise UserError(f"--val-last must be at least 1, not {self.val_last}")

    @property
    def _given(self) -> int:
        given = [self.val_fraction is not None, self.val_last is not None, bool(self.validation)]
        return given.count(True)

    @property
    def is_default(self) -> bool:
        return not self._given


@dataclass
class Inputs:
    """Of the `divided` sources, the share `fraction` is held out. `skipped` counts whole files."""

    divided: list[Source] = field(default_factory=list)
    training: list[Source] = field(default_factory=list)
    held_out: list[Source] = field(default_factory=list)
    fraction: float = 0.0
    skipped: dict[str, int] = field(default_factory=dict)

    @property
    def groups(self) -> list[tuple[list[Source], float]]:
        """Each with the share of it that is held out."""
        return [(self.divided, self.fraction), (self.training, 0.0), (self.held_out, 1.0)]

    @property
    def sources(self) -> list[Source]:
        return [*self.divided, *self.training, *self.held_out]


def find_inputs(inputs: Sequence[str | Path], reading: ReadOptions, flags: SplitFlags) -> Inputs:
    tally = Tally()
    found = find_sources(inputs, reading, tally)
    held_out = find_sources(flags.validation, reading, tally)
    refuse_unnamed_records([*found, *held_out], reading)
    chosen = Inputs(divided=_without(found, held_out), held_out=held_out, skipped=tally.skipped)
    if flags.split_names and flags.val_fraction != 1:
        _honour_names(chosen, found, holds_out=flags.is_default)
    chosen.fraction = _fraction(chosen, flags)
    return chosen


def find_training_text(
    inputs: Sequence[str | Path], reading: ReadOptions, *, split_names: bool
) -> list[Source]:
    """Return the sources, without the files that are named as held out."""
    found = find_inputs(inputs, reading, SplitFlags(split_names=split_names))
    return [*found.divided, *found.training]


def _without(sources: Sequence[Source], held_out: Sequence[Source]) -> list[Source]:
    """A folder of inputs may contain the validation file, which must not be trained on."""
    names = {source.name for source in held_out}
    return [source for source in sources if source.name not in names]


def _honour_names(chosen: Inputs, found: Sequence[Source], *, holds_out: bool) -> None:
    """A folder's validation files are held out, or else its test files. Neither is trained on.

    Without `holds_out`, a flag chooses the validation split, and both kinds are left out.
    """
    marks = marked_splits(chosen.divided, among=found, of_given_paths=holds_out)
    with_validation = {mark.folder for mark in marks.values() if mark.split == "validation"}
    with_held_out = {mark.folder for mark in marks.values() if mark.split != "train"}
    if not with_held_out:
        return
    sources = chosen.divided
    chosen.divided = []
    named_held_out = []
    left_out = []
    for source in sources:
        mark = marks.get(source.name)
        if mark is None or mark.split == "train":
            has_own_split = any(path.parent in with_held_out for path in source.found_as)
            (chosen.training if has_own_split and holds_out else chosen.divided).append(source)
        elif holds_out and (mark.split == "validation" or mark.folder not in with_validation):
            named_held_out.append(source)
        else:
            left_out.append(source)
    if not (chosen.divided or chosen.training):
        raise UserError(
            f"there is nothing to train on, since every name marks held-out text: "
            f"{_paths(sources)}. Add the training files, or {IGNORE_THEM}. To only evaluate on "
            "them, prepare them with --val-fraction 1"
        )
    if named_held_out:
        chosen.held_out += named_held_out
        logger.info("held out, as their names say: %s", _paths(named_held_out))
    if left_out:
        chosen.skipped["files named as held out"] = len(left_out)
        logger.info("left out, since their names mark held-out text: %s", _paths(left_out))


def _paths(sources: Sequence[Source]) -> str:
    return listed([source.found_as[-1] for source in sources])


def _fraction(chosen: Inputs, flags: SplitFlags) -> float:
    if not chosen.sources:
        raise UserError("there is nothing to prepare; name at least one input")
    if not (flags.is_default and chosen.divided):
        return flags.val_fraction or 0.0
    size_is_known = all(source.format != "hub" for source in chosen.divided)
    size = sum(source.size for source in chosen.divided)
    return 0.05 if size_is_known and size < SMALL_CORPUS_BYTES else 0.005
