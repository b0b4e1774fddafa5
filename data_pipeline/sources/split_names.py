"""The splits that the names in a folder mark, as in `train.jsonl` and `test/part-0.parquet`.

The words are those of the Hugging Face hub. A name marks a split if it has a partner that differs
in that word alone, or if it is little more than the word. Any other name with such a word is in
doubt, since `dev_notes.txt` and `blood_test.csv` are ordinary text.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.sources.discovery import format_suffix, has_known_format, listed
from data_pipeline.sources.records import Source

SplitName = Literal["train", "validation", "test"]

_WORDS: dict[str, SplitName] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
# These name a split even without a partner: `test-00000-of-00002.parquet`, or `wiki.valid.raw`.
_ALONE = re.compile(r"(.*\.)?(train|validation|valid|val|test)([-_]?\d+(-of-\d+)?)?(\..*)?")
_MANUALS = (".md", ".rst")
IGNORE_THEM = "pass --no-split-names to read every file as ordinary text"


class NamedSplit(NamedTuple):
    """`folder` holds the file or the subfolder that has the name."""

    split: SplitName
    folder: Path


class _Name(NamedTuple):
    """A file's or a subfolder's name that has a split's word. `others` are its other words."""

    path: Path
    splits: frozenset[SplitName]
    others: tuple[str, ...]
    has_word_at_an_end: bool
    is_given: bool


def marked_splits(
    sources: Sequence[Source], among: Sequence[Source], *, of_given_paths: bool
) -> dict[str, NamedSplit]:
    """Return the splits by source. `among` are all the sources that were found with these.

    With `of_given_paths`, a path that the user gave is marked too, if its partner for training was
    given with it. That is how `data/*` arrives from a shell.
    """
    names = {
        source.name: [name for name in _names_to(source) if of_given_paths or not name.is_given]
        for source in among
    }
    splits_of_alike: dict[tuple[Path, tuple[str, ...]], set[SplitName]] = defaultdict(set)
    for own in names.values():
        for name in own:
            splits_of_alike[name.path.parent, name.others] |= name.splits
    is_source_tree = sum(map(_is_data_file, among)) < len(among) / 2
    marks = {}
    in_doubt = []
    for source in sources:
        for name in names[source.name]:
            alike = splits_of_alike[name.path.parent, name.others]
            has_partner = alike != name.splits
            if is_source_tree or name.is_given:
                is_sure = has_partner and "train" in alike
            else:
                is_sure = has_partner or bool(_ALONE.fullmatch(name.path.name.lower()))
            if len(name.splits) == 1 and is_sure:
                (split,) = name.splits
                marks[source.name] = NamedSplit(split, name.path.parent)
                break
        else:
            if not is_source_tree:
                in_doubt += [name.path for name in names[source.name] if _may_mark(name, source)]
    if in_doubt:
        raise UserError(
            f"cannot tell whether these names mark held-out text: {listed(sorted(set(in_doubt)))}. "
            f"If they do, give only the other files as inputs; if not, {IGNORE_THEM}"
        )
    return marks


def _is_data_file(source: Source) -> bool:
    """Source code and manuals have tests and training as their subjects."""
    path = source.found_as[-1] if source.found_as else Path(source.name)
    if has_known_format(path):
        return format_suffix(path) not in _MANUALS
    return format_suffix(path).removeprefix(".") in ("", *_WORDS)


def _names_to(source: Source) -> list[_Name]:
    """Return the names on its path, outermost first, so that `train/test_3.txt` is for training."""
    names = []
    for path in source.found_as:
        name = path.name.lower()
        if path == source.found_as[-1]:
            if not _is_data_file(source):
                continue
            if has_known_format(path):
                name = name.rpartition(format_suffix(path))[0]
        words = re.findall(r"[^\W\d_]+", name)
        if splits := frozenset(_WORDS[word] for word in words if word in _WORDS):
            others = tuple(word for word in words if word not in _WORDS)
            at_an_end = words[0] in _WORDS or words[-1] in _WORDS
            is_given = path == source.found_as[0]
            names.append(
                _Name(path, splits, others, has_word_at_an_end=at_an_end, is_given=is_given)
            )
    return names


def _may_mark(name: _Name, source: Source) -> bool:
    """A book may be called `the_test_of_time.txt`."""
    is_title = source.format == "text" and not name.has_word_at_an_end
    is_for_training = name.splits == {"train"}
    return _is_data_file(source) and not (is_for_training or is_title or name.is_given)
