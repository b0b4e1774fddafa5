"""The difference of two methods' NLLs, and its interval over held-out text and seeds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from data_pipeline.manifest import fingerprint
from pretrain.draws import Floats
from pretrain.evaluation.statistics import Noise, noise_over_groups
from pretrain.report.groups import Method
from pretrain.report.runs import Run
from pretrain.report.tables import Compound

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """Of two validation NLLs. `margin` is half the interval, and None if nothing gives one."""

    value: float
    margin: float | None

    @property
    def resolved(self) -> bool:
        return self.margin is not None and abs(self.value) > self.margin

    @property
    def outcome(self) -> str:
        if not self.resolved:
            return "not resolved"
        return "better" if self.value < 0 else "worse"

    @property
    def cell(self) -> Compound:
        if self.margin is None:
            return Compound(f"{self.value:+.3f} (no interval)", {"": self.value})
        low = self.value - self.margin
        high = self.value + self.margin
        text = f"{self.value:+.3f} ({low:+.3f} to {high:+.3f})"
        return Compound(text, {"": self.value, "low": low, "high": high})


class Blocks(NamedTuple):
    """The summed NLL and the tokens of each block of held-out rows."""

    nlls: Sequence[float]
    tokens: Sequence[float]


def _measurements(run: Run) -> dict[str, Blocks]:
    """By what was scored: the last validation first, and then each `eval nll` of the same text."""
    own = Blocks(run.ranked.block_nlls, run.summary["val_block_tokens"])
    found = {fingerprint([run.validation_data, own.tokens]): own}
    for result in sorted(run.results("nll"), key=lambda result: -result["protocol"]["rows"]):
        protocol = dict(result["protocol"])
        details = result["details"]
        depth = protocol.pop("loops"), protocol.pop("adaptive")
        is_own = protocol["data_fingerprint"] == run.validation_data
        if is_own and depth == (run.recipe.loop.max, None) and details["row_blocks"]:
            tokens = np.bincount(details["row_blocks"], details["row_tokens"]).tolist()
            nlls = np.bincount(details["row_blocks"], details["row_nlls"]).tolist()
            found[fingerprint([protocol | {"draws": None}, tokens])] = Blocks(nlls, tokens)
    return {key: blocks for key, blocks in found.items() if len(blocks.tokens) > 1}


def _shared_blocks(ours: Method, theirs: Method) -> list[Blocks]:
    """Each run's, from the first measurement that all have."""
    by_run = [_measurements(run) for run in (*ours.runs, *theirs.runs)]
    for key in by_run[0]:
        if all(key in own for own in by_run):
            return [own[key] for own in by_run]
    return []


def has_blocks(method: Method, rivals: Sequence[Method]) -> bool:
    return any(_shared_blocks(method, rival) for rival in rivals if rival is not method)


def difference(ours: Method, theirs: Method) -> Difference:
    """The seeds alone give no interval, since they all score the same text."""
    blocks = _shared_blocks(ours, theirs)
    if not blocks:
        return Difference(ours.val_nll - theirs.val_nll, margin=None)
    nlls = np.array([each.nlls for each in blocks])
    seeds = len(ours.runs)
    return difference_over_blocks(nlls[:seeds], nlls[seeds:], tokens=blocks[0].tokens)


def difference_over_blocks(ours: Floats, theirs: Floats, tokens: Sequence[float]) -> Difference:
    """Student's interval, with Welch and Satterthwaite's degrees of freedom.

    `ours` and `theirs` are summed NLLs [seeds, blocks].
    """
    gaps = ours.mean(0) - theirs.mean(0)
    value = float(gaps.sum() / sum(tokens))
    over_text = noise_over_groups(gaps, tokens)
    if over_text is None:
        return Difference(value, margin=None)
    noises = [over_text, *_noise_of_seeds(ours.sum(1) / sum(tokens), theirs.sum(1) / sum(tokens))]
    variance = sum(noise.variance for noise in noises)
    if not variance:
        return Difference(value, margin=0.0)
    freedom = variance**2 / sum(noise.variance**2 / noise.freedom for noise in noises)
    quantile = float(student.ppf((1 + CONFIDENCE) / 2, freedom))
    return Difference(value, margin=quantile * math.sqrt(variance))


def _noise_of_seeds(ours: Floats, theirs: Floats) -> Iterator[Noise]:
    """A method with one seed is taken to vary as much as the other."""
    for nlls, others in ((ours, theirs), (theirs, ours)):
        if len(nlls) > 1:
            lent = 1 if len(others) == 1 else 0
            yield Noise(float(np.var(nlls, ddof=1)) * (1 / len(nlls) + lent), len(nlls) - 1)
