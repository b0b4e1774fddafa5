"""How well the documents fit the rows: what is cut off, and what is padding."""

import logging
from dataclasses import dataclass

import numpy as np

from data_pipeline.lengths import length_that_would_do, lost_share, sampled_lengths
from data_pipeline.split_reader import Split
from pretrain.batches import Corpus

logger = logging.getLogger(__name__)

MUCH_CUT = 0.05
MUCH_PADDING = 0.5


@dataclass(frozen=True)
class RowUse:
    """`cut` is a share of the rows, and `padding` one of the positions."""

    cut: float = 0.0
    padding: float = 0.0
    warnings: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        return (
            f"{self.cut:.1%} of the rows are cut, and {self.padding:.1%} of positions are padding"
        )

    @property
    def facts(self) -> dict[str, float]:
        return {"cut_rows_share": self.cut, "padding_share": self.padding}

    def warn(self) -> None:
        for warning in self.warnings:
            logger.warning("%s", warning)


def row_use(corpus: Corpus) -> RowUse:
    """Of the training split."""
    if corpus.layout in ("packed", "fixed"):
        return RowUse()
    by_folder = [_use_of(split, corpus) for split in corpus.splits("train")]
    shares = [[use.cut, use.padding] for use in by_folder]
    cut, padding = np.average(shares, axis=0, weights=np.diff(corpus.slots)).tolist()
    warnings = tuple(warning for use in by_folder for warning in use.warnings)
    return RowUse(cut=cut, padding=padding, warnings=warnings)


def _use_of(split: Split, corpus: Corpus) -> RowUse:
    layout = corpus.row_layout
    lengths, prompts = sampled_lengths(split)
    held = np.minimum(lengths, layout.room)
    lost = lost_share(split, layout.room)
    remedy = length_that_would_do(split, frame=len(layout.opening))
    if layout.has_padding:
        remedy += ", and data that is prepared with --layout packed loses and wastes nothing"
    has_row = (prompts < layout.room) | corpus.keeps_unscored_rows
    if corpus.overlong == "skip":
        has_row = lengths <= layout.room
    cut = float(np.mean(lengths[has_row] > layout.room))
    padding = float(layout.room - held[has_row].mean()) / layout.length
    problems = []
    if cut and max(cut, lost) > MUCH_CUT:
        problems.append(f"{cut:.1%} of the rows are cut, and {lost:.1%} of the text is lost")
    if not has_row.all():
        problems.append(f"{1 - has_row.mean():.1%} of the documents are too long, and are left out")
    if padding > MUCH_PADDING:
        problems.append(f"{padding:.1%} of the positions are padding, which costs as much as text")
    warnings = (f"in {split.folder}, {', and '.join(problems)}; {remedy}",) if problems else ()
    return RowUse(cut=cut, padding=padding, warnings=warnings)
