"""The paragraphs of many passages, found at once, since a loop over them would slow `prepare`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from data_pipeline.shards import offsets_of
from data_pipeline.windows import BASE, Hashes

Ints = NDArray[np.int64]

# In bytes. Shorter ones, such as headings, recur in any text, and are passed over.
SHORTEST_PARAGRAPH = 32
# Where blank lines are further apart than this, each line is a paragraph.
LONGEST_PARAGRAPH = 1900
_WORD_BYTES = 8
_SAMPLED_WORDS = 8


@dataclass(frozen=True)
class Paragraphs:
    """Paragraph i is text[starts[i] : ends[i]], and lies in passage number passages[i]."""

    text: bytes
    passages: Ints
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, passages: Sequence[bytes]) -> "Paragraphs":
        """Without the white space around them."""
        text = b"".join(passages)
        content = np.frombuffer(text, np.uint8)
        passage_ends = offsets_of(list(map(len, passages)))[1:]
        ends_line = content == ord("\n")
        ends_line[passage_ends - 1] = True
        bounds = np.concatenate([[0], np.flatnonzero(ends_line) + 1])
        starts, ends = _stripped(content, starts=bounds[:-1].copy(), ends=bounds[1:].copy())

        lines = np.flatnonzero(starts < ends)
        starts = starts[lines]
        ends = ends[lines]
        owners = passage_ends.searchsorted(starts, side="right")
        follows_blank_line = np.diff(lines, prepend=-2) > 1
        opens = follows_blank_line | (np.diff(owners, prepend=-1) > 0)
        is_too_long = ends[np.roll(opens, -1)] - starts[opens] > LONGEST_PARAGRAPH
        opens |= is_too_long[opens.cumsum() - 1]

        ends = ends[np.roll(opens, -1)]
        starts = starts[opens]
        kept = ends - starts >= SHORTEST_PARAGRAPH
        return cls(text, passages=owners[opens][kept], starts=starts[kept], ends=ends[kept])

    @property
    def sizes(self) -> Ints:
        return self.ends - self.starts

    def hashes(self) -> Hashes:
        """Of each one's size and 64 evenly spread bytes. Near copies may count as copies."""
        places = max(len(self.text) - _WORD_BYTES + 1, 0)
        word_at = np.ndarray(places, "<u8", self.text, strides=(1,))
        room = self.sizes - _WORD_BYTES
        hashes = self.sizes.astype(np.uint64)
        for number in range(_SAMPLED_WORDS):
            hashes ^= word_at[self.starts + room * number // (_SAMPLED_WORDS - 1)]
            hashes *= np.uint64(BASE)
            hashes ^= hashes >> np.uint64(32)
        return hashes


def _stripped(content: NDArray[np.uint8], *, starts: Ints, ends: Ints) -> tuple[Ints, Ints]:
    """Moves each line's bounds inward, past spaces and control characters."""
    for bounds, step, inside in ((ends, -1, -1), (starts, 1, 0)):
        moving = np.flatnonzero(starts < ends)
        while len(moving := moving[content[bounds[moving] + inside] <= ord(" ")]):
            bounds[moving] += step
            moving = moving[starts[moving] < ends[moving]]
    return starts, ends
