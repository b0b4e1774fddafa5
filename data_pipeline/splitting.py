"""Which inputs are for training, which are held out, and which are divided by content."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.sources.discovery import find_sources, listed
from data_pipeline.sources.records import ReadOptions, Source, Tally
from data_pipeline.sources.split_names import IGNORE_THEM, marked_splits

logger = logging.getLogger(__name__)

SMALL_CORPUS_BYTES = 100 * 10**6


@dataclass
class Inputs:
    """Of the `divided` sources, the share `fraction` is held out. `skipped` counts whole files."""

    divided: list[Source] = field(default_factory=list)
    training: list[Source] = field(default_factory=list)
    held_out: list[Source] = field(default_factory=list)
    fraction: float = 0.0
    skipped: dict[str, int] = field(default_factory=dict)
    # Neither a flag nor a name chose the split, so one that comes out empty may be mended.
    fills_splits: bool = False

    @property
    def groups(self) -> list[tuple[list[Source], float]]:
        """The groups of sources, each with the share of it that is held out."""
        return [(self.divided, self.fraction), (self.training, 0.0), (self.held_out, 1.0)]

    @property
    def sources(self) -> list[Source]:
        return [*self.divided, *self.training, *self.held_out]


def find_inputs(
    inputs: Sequence[str | Path],
    reading: ReadOptions,
    *,
    val_fraction: float | None = None,
    val_last: int | None = None,
    validation: Sequence[str | Path] = (),
    split_names: bool,
) -> Inputs:
    flags = [val_fraction is not None, val_last is not None, bool(validation)].count(True)
    if flags > 1:
        raise UserError("give only one of --val-fraction, --val-last and --validation")
    if val_fraction is not None and not 0 <= val_fraction <= 1:
        raise UserError(f"--val-fraction must lie between 0 and 1, not {val_fraction}")
    if val_last is not None and val_last < 1:
        raise UserError(f"--val-last must be at least 1, not {val_last}")
    if not (inputs or validation):
        raise UserError("there is nothing to prepare; name at least one input")

    tally = Tally()
    found = find_sources(inputs, reading, tally)
    held_out = find_sources(validation, reading, tally)
    _refuse_unread_flags([*found, *held_out], reading)
    # A folder of inputs may contain the validation file, which must not be trained on.
    names = {source.name for source in held_out}
    divided = [source for source in found if source.name not in names]
    chosen = Inputs(divided=divided, held_out=held_out, skipped=tally.skipped)
    if split_names and val_fraction != 1:
        _honour_names(chosen, found, holds_out=not flags)
    chosen.fraction = (val_fraction or 0.0) if flags else _default_fraction(chosen.divided)
    chosen.fills_splits = not flags and not chosen.held_out
    return chosen


def _refuse_unread_flags(sources: Sequence[Source], reading: ReadOptions) -> None:
    formats = {source.format for source in sources}
    if reading.text_field and "text_field" in reading.typed_flags and formats == {"text"}:
        raise UserError("plain text has no fields; leave --text-field out, or give the --format")
    if {"documents", "separator"}.intersection(reading.typed_flags) and "text" not in formats:
        raise UserError(
            "--documents and --separator cut plain text, and each record of these inputs is one "
            "document; leave them out"
        )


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


def _default_fraction(divided: Sequence[Source]) -> float:
    if not divided:
        return 0.0
    size_is_known = all(source.format != "hub" for source in divided)
    size = sum(source.size for source in divided)
    return 0.05 if size_is_known and size < SMALL_CORPUS_BYTES else 0.005
