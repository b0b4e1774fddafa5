"""The loop count S at which a run is ranked.

The best of several NLLs would flatter a looped model. So the held-out blocks are cut in two, and
each half is scored at the S that does best on the other.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Ranked(NamedTuple):
    """A validation NLL, its sum in each block, and the one or two counts that it was taken at."""

    nll: float
    block_nlls: list[float]
    loops: set[int]


def at_chosen_loops(summary: Mapping[str, Any]) -> Ranked:
    """For a finished run. One that has no two halves, or no blocks for each S, stays at S_max."""
    tokens = summary["val_block_tokens"]
    # S = 0 leaves the looped block out, which is no way to use the model.
    by_loops = {int(s): nlls for s, nlls in summary["val_block_nlls_by_loops"].items() if s != "0"}
    if len(by_loops) < 2 or len(tokens) < 2:
        most = max(map(int, summary["val_nll_by_loops"]))
        return Ranked(summary["val_nll"], summary["val_block_nlls"], loops={most})
    first = slice(len(tokens) // 2)
    second = slice(len(tokens) // 2, None)
    for_first = _best(by_loops, on=second)
    for_second = _best(by_loops, on=first)
    block_nlls = by_loops[for_first][first] + by_loops[for_second][second]
    return Ranked(sum(block_nlls) / sum(tokens), block_nlls, loops={for_first, for_second})


def _best(by_loops: Mapping[int, Sequence[float]], *, on: slice) -> int:
    """A tie goes to the fewest loops."""
    return min(sorted(by_loops), key=lambda loops: sum(by_loops[loops][on]))
