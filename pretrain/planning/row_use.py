"""How well the documents fit the rows: what is cut off, and what is padding."""

import logging
from dataclasses import dataclass

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.shards import Split
from pretrain.batches import Corpus
from pretrain.draws import Ints

logger = logging.getLogger(__name__)

# Of each folder, evenly spread. Reading a shard includes checking it.
SAMPLED_SHARDS = 4
MUCH_CUT = 0.05
MUCH_PADDING = 0.5
_MOST_DOCUMENTS = 0.99


@dataclass(frozen=True)
class RowUse:
    """`cut` and `unscored` are shares of the rows, and `padding` one of the positions."""

    cut: float = 0.0
    unscored: float = 0.0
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
    """Of the training split. Refuses data of which the rows would hold nothing to score."""
    if corpus.layout not in ("padded", "prompted"):
        return RowUse()
    by_folder = [_use_of(split, corpus) for split in corpus.splits("train")]
    shares = [[use.cut, use.unscored, use.padding] for use in by_folder]
    cut, unscored, padding = np.average(shares, axis=0, weights=np.diff(corpus.slots)).tolist()
    warnings = tuple(warning for use in by_folder for warning in use.warnings)
    return RowUse(cut=cut, unscored=unscored, padding=padding, warnings=warnings)


def _sampled_lengths(split: Split) -> tuple[Ints, Ints]:
    """Of the documents, and of their prompts."""
    count = len(split.info.shards)
    numbers = np.linspace(0, count - 1, min(count, SAMPLED_SHARDS)).round().astype(int)
    lengths = []
    prompts = []
    for shard in map(split.shard, numbers.tolist()):
        lengths.append(shard.lengths)
        own = shard.prompt_lengths
        prompts.append(np.zeros_like(shard.lengths) if own is None else own)
    return np.concatenate(lengths).astype(np.int64), np.concatenate(prompts).astype(np.int64)


def _use_of(split: Split, corpus: Corpus) -> RowUse:
    length = corpus.length
    needed, prompts = _sampled_lengths(split)
    if corpus.layout == "padded":
        needed += 1  # For the BOS.
    cut = float(np.mean(needed > length))
    unscored = float(np.mean(prompts >= length))
    padding = float(1 - np.minimum(needed, length).mean() / length)
    enough = int(np.quantile(needed, _MOST_DOCUMENTS, method="higher"))
    remedy = f"--set model.length={enough} holds {_MOST_DOCUMENTS:.0%} of the documents whole"
    if corpus.layout == "padded":
        remedy += ", and data that is prepared with --layout packed wastes nothing"
    if unscored == 1:
        raise UserError(
            f"every prompt in {split.folder} fills its row of {length} tokens, so no answer is "
            f"left to score; {remedy}"
        )
    problems = []
    if cut > MUCH_CUT:
        problems.append(f"{cut:.1%} of the rows are cut")
    if unscored:
        problems.append(f"{unscored:.1%} of the rows lose their whole answer")
    if padding > MUCH_PADDING:
        problems.append(f"{padding:.1%} of the positions are padding, which costs as much as text")
    warnings = (f"in {split.folder}, {', and '.join(problems)}; {remedy}",) if problems else ()
    return RowUse(cut=cut, unscored=unscored, padding=padding, warnings=warnings)
