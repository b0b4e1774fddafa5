"""The second verdict: which method and sampler is best within a few network calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from pretrain.draws import Floats
from pretrain.evaluation.few_step import STEPS
from pretrain.evaluation.statistics import Mean, mean
from pretrain.report.equal_entropy import CooledBaseline
from pretrain.report.groups import Group, Method
from pretrain.report.intervals import CONFIDENCE, Difference, difference_over_blocks
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.results import protocol_note, sampler_of, settings_of
from pretrain.report.seeds import Result
from pretrain.report.tables import Cell, Compound, Table

TASK = "few-step"
_AXES = {"network_calls": "network calls a sample", "flops": "inference FLOPs a sample"}


@dataclass(frozen=True)
class Entry:
    """One way to sample a method. `results` has one for each of its seeds."""

    method: Method
    results: Sequence[Result]

    @property
    def label(self) -> str:
        """Entries that differ only in their steps share it."""
        first = self.results[0]
        parts = [self.method.label, sampler_of(first)]
        if first["trained_loops"] > 1:
            parts.append(f"S = {first['protocol']['loops']}")
        if first["protocol"]["adaptive"] is not None:
            parts.append(f"adaptive = {first['protocol']['adaptive']}")
        return ", ".join(map(str, parts))

    @property
    def sampler(self) -> str:
        return str(self.results[0]["protocol"]["sampler"])

    @property
    def is_bound(self) -> bool:
        return self.results[0]["bound"]

    def average(self, key: str) -> float:
        return fmean(result[key] for result in self.results)

    @property
    def nll(self) -> Mean:
        return mean([result["nll"] for result in self.results])

    def _by_block(self, key: str) -> Floats:
        """[seeds, blocks]"""
        details = [result["details"] for result in self.results]
        return np.array([np.bincount(each["row_blocks"], each[key]) for each in details])

    def minus(self, other: "Entry") -> Difference:
        tokens = self._by_block("row_tokens")[0].tolist()
        return difference_over_blocks(
            self._by_block("row_nlls"), other._by_block("row_nlls"), tokens=tokens
        )

    @cached_property
    def samples(self) -> Sequence[Result]:
        """Each seed's judged samples under the same settings, if there are any."""
        own = settings_of(self.results[0]) | {"draws": None}
        found = [
            results
            for results in self.method.results_by_seed("generation")
            if settings_of(results[0]) == own and results[0]["protocol"]["precision"] == "float64"
        ]
        return max(found, key=lambda each: (len(each), each[0]["protocol"]["samples"]), default=[])


class Contest(NamedTuple):
    """The entries that keep within one limit, each at its best step count, and the best first."""

    limit: str
    calls: int
    entries: list[Entry]


def _by_protocol(group: Group) -> list[list[Entry]]:
    """Only the results on the same rows are compared. The protocol with the most comes first."""
    sets: dict[str, list[Entry]] = {}
    for method in group.ranking:
        for results in method.results_by_seed(TASK):
            protocol = results[0]["protocol"] | {"seed": None}
            key = protocol_note({"protocol": protocol})
            sets.setdefault(key, []).append(Entry(method, results))
    return sorted(sets.values(), key=len, reverse=True)


def _within(entries: Sequence[Entry], cost: str, most: float) -> list[Entry]:
    best: dict[str, Entry] = {}
    for entry in sorted(entries, key=lambda entry: entry.nll.value):
        # The slack absorbs the rounding of a mean.
        if entry.method.is_diffusion and entry.average(cost) <= most * (1 + 1e-9):
            best.setdefault(entry.label, entry)
    return list(best.values())


def _contests(group: Group, entries: Sequence[Entry]) -> Iterator[Contest]:
    """At equal calls, and at equal FLOPs where that changes the field."""
    runs = [method.runs[0] for method in group.methods if method.is_diffusion]
    if not runs:
        return
    cheapest_call = min(
        run.summary["inference_flops_by_loops"][str(run.recipe.loop.max)] * run.summary["length"]
        for run in runs
    )
    for calls in STEPS:
        by_calls = _within(entries, "network_calls", calls)
        by_flops = _within(entries, "flops", calls * cheapest_call)
        if by_calls:
            yield Contest(f"{calls} network calls", calls, by_calls)
        if by_flops and list(map(id, by_flops)) != list(map(id, by_calls)):
            yield Contest(f"the FLOPs of {calls} plain calls", calls, by_flops)


def first_contest(group: Group) -> Contest:
    """That of the fewest calls."""
    return next(_contests(group, _by_protocol(group)[0]))


def _ratio(group: Group, contest: Contest, entry: Entry) -> Mean | None:
    if not entry.samples:
        return None
    ratios = CooledBaseline(group, "generation").ratios(entry.method, entry.samples)
    return ratios.get(contest.calls)


def headlines(group: Group) -> Iterator[str]:
    """One sentence for each limit that has rivals."""
    for entries in _by_protocol(group)[:1]:
        for contest in _contests(group, entries):
            best, *others = contest.entries
            if not others:
                continue
            rival = next((each for each in others if not best.minus(each).resolved), others[0])
            gap = best.minus(rival)
            # An exact figure cannot be shown to beat a bound, so the samples must back it.
            leads_a_bound = not best.is_bound and any(each.is_bound for each in others)
            claim = "leads" if leads_a_bound else "is best"
            if not gap.resolved:
                claim = "leads, but that is not resolved"
            sentence = (
                f"Within {contest.limit}, {best.label} {claim}: its few-step NLL against "
                f"{rival.label} is {gap.cell.text} nats."
            )
            if leads_a_bound:
                sentence += " The figures of random orders are only upper bounds."
            if ratio := _ratio(group, contest, best):
                sentence += (
                    f" At equal entropy, it has {ratio.value:.2f} times the perplexity of "
                    f"{group.baseline.label} with ancestral."
                )
            yield sentence


def _row(group: Group, contest: Contest, entry: Entry) -> dict[str, Cell]:
    best = contest.entries[0]
    row: dict[str, Cell] = {
        "within": contest.limit,
        "method and sampler": entry.label,
        "calls": entry.average("network_calls"),
        "few-step NLL": entry.nll,
        "is": "a bound" if entry.is_bound else "exact",
        "minus the best": None if entry is best else entry.minus(best).cell,
        "seeds": len(entry.results),
    }
    if entry.samples:
        figures = {
            key: mean([result[key] for result in entry.samples])
            for key in ("perplexity", "entropy")
        }
        text = f"{figures['perplexity'].value:.0f} / {figures['entropy'].value:.2f}"
        row["samples"] = Compound(text, figures)
        row["ratio at equal entropy"] = _ratio(group, contest, entry)
    return row


def _plot(group: Group, entries: Sequence[Entry], cost: str) -> Plot:
    lines: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: entry.average(cost)):
        if entry.method.is_diffusion:
            lines.setdefault(entry.label, []).append(entry)
    curves = [
        Curve.of(label, x=[each.average(cost) for each in own], y=[each.nll for each in own])
        for label, own in lines.items()
    ]
    references = [entry for entry in entries if not entry.method.is_diffusion]
    png = line_plot(
        curves,
        group.palette,
        levels={f"{entry.method.label}, for reference": entry.nll.value for entry in references},
        xlabel=_AXES[cost],
        ylabel="few-step NLL (nats a token)",
        xscale="log",
    )
    return Plot(f"few-steps-by-{cost}".replace("_", "-"), f"Quality against {_AXES[cost]}", png)


def few_step_items(group: Group) -> Iterator[Table | Plot]:
    for entries in _by_protocol(group):
        contests = list(_contests(group, entries))
        rows = [_row(group, contest, entry) for contest in contests for entry in contest.entries]
        notes = [
            "The few-step NLL is that of held-out text under the sampler itself, in nats a token. "
            f"Brackets hold {CONFIDENCE:.0%} intervals, as in the first verdict.",
            "That NLL punishes a method which gives up diversity on purpose. So the samples' "
            "perplexity / entropy stands beside it, where `generation` was evaluated alike. The "
            f"ratio is to {group.baseline.label} with ancestral, in as many steps as the limit "
            "has calls, at the temperature that gives the same entropy. Below 1 is better.",
            protocol_note(entries[0].results[0]),
        ]
        yield Table("few-steps", "The best method and sampler in few steps", rows, notes)
        if any(entry.method.is_diffusion for entry in entries):
            yield from (_plot(group, entries, cost) for cost in _AXES)
