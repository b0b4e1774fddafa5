"""Which method wins: the ranking, and whether each difference is more than chance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.stats import t as student

from pretrain.evaluation.statistics import mean
from pretrain.report.groups import Group, Method
from pretrain.report.tables import Cell, Compound, Table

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


class _Noise(NamedTuple):
    variance: float
    freedom: int


def _noise_of_seeds(ours: Method, theirs: Method) -> Iterator[_Noise]:
    """A method with one seed is taken to vary as much as the other."""
    for method, other in ((ours, theirs), (theirs, ours)):
        nlls = [run.summary["val_nll"] for run in method.runs]
        if len(nlls) > 1:
            lent = 1 if len(other.runs) == 1 else 0
            yield _Noise(float(np.var(nlls, ddof=1)) * (1 / len(nlls) + lent), len(nlls) - 1)


def _noise_of_rows(ours: Method, theirs: Method) -> Iterator[_Noise]:
    """Both saw the same blocks of rows. Version 0.1.0 did not store their NLLs."""
    blocks = [[run.summary.get("val_nll_by_block", []) for run in m.runs] for m in (ours, theirs)]
    counts = {len(each) for own in blocks for each in own}
    if len(counts) == 1 and min(counts) > 1:
        gaps = np.mean(blocks[0], axis=0) - np.mean(blocks[1], axis=0)
        yield _Noise(float(np.var(gaps, ddof=1)) / len(gaps), len(gaps) - 1)


def difference(ours: Method, theirs: Method) -> Difference:
    """Student's interval, with Welch and Satterthwaite's degrees of freedom."""
    value = ours.val_nll - theirs.val_nll
    noises = [*_noise_of_seeds(ours, theirs), *_noise_of_rows(ours, theirs)]
    variance = sum(noise.variance for noise in noises)
    if not variance:
        return Difference(value, margin=0.0 if noises else None)
    freedom = variance**2 / sum(noise.variance**2 / noise.freedom for noise in noises)
    return Difference(
        value, float(student.ppf((1 + CONFIDENCE) / 2, freedom)) * math.sqrt(variance)
    )


def headline(group: Group) -> str:
    if not group.methods:
        return "No run is finished, so there is no verdict yet."
    best, *others = group.ranking
    if not others:
        return (
            f"{best.label} has a validation NLL of {best.val_nll:.3f}, and no rival on equal terms."
        )
    unigram_nll = best.runs[0].summary["unigram_nll"]
    if unigram_nll is not None and best.val_nll >= unigram_nll:
        return "No method beats a table of token frequencies, so there is no verdict."
    budget = best.runs[0].summary["budget_flops"]
    terms = "On unequal terms" if group.unmatched else f"At equal compute ({budget:.3g} FLOPs)"
    if not (group.unmatched or best.runs[0].summary.get("flops_are_known", True)):
        terms = "At equal added compute, after imported models"
    rivals = [method for method in others if not difference(best, method).resolved]
    gap = difference(best, (rivals or others)[0]).cell.text
    if rivals:
        more = f", or against {len(rivals) - 1} more" if len(rivals) > 1 else ""
        return (
            f"{terms}, {best.label} has the lowest validation NLL, but its lead is not resolved "
            f"against {rivals[0].label}, at {gap} nats{more}."
        )
    return (
        f"{terms}, {best.label} wins. Its validation NLL against {others[0].label} is {gap} nats."
    )


def verdict_table(group: Group) -> Table:
    ranking = group.ranking
    rows: list[dict[str, Cell]] = []
    for rank, method in enumerate(ranking, 1):
        row: dict[str, Cell] = {
            "rank": rank,
            "method": method.label,
            "val NLL": mean([run.summary["val_nll"] for run in method.runs]),
            "seeds": len(method.runs),
            "minus the baseline": None,
            "than the baseline": None,
        }
        if method is group.baseline:
            row["than the baseline"] = "baseline" if len(ranking) > 1 else None
        else:
            gap = difference(method, group.baseline)
            row |= {"minus the baseline": gap.cell, "than the baseline": gap.outcome}
        if rank < len(ranking):
            gap = difference(method, ranking[rank])
            row |= {"minus the next": gap.cell, "than the next": gap.outcome}
        rows.append(row)
    note = (
        f"Nats a token; lower is better. Brackets hold {CONFIDENCE:.0%} intervals, which cover the "
        "choice of validation rows, and the seeds where a method has several. They are not widened "
        "for the number of comparisons."
    )
    return Table(
        "verdict", "The methods, ranked by validation NLL", rows, [note] if len(rows) > 1 else []
    )
