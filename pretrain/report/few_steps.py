"""The second verdict: which method and sampler is best within a few network calls.

Any model gets a lower generative perplexity from a lower temperature, and pays in entropy. So
samples are set against the baseline's at the same entropy, interpolated between its temperatures.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pretrain.evaluation.few_step import STEPS
from pretrain.evaluation.statistics import Mean, exponential, mean
from pretrain.network.config import CAUSAL
from pretrain.report.comparisons import CONFIDENCE, Comparison
from pretrain.report.evaluations import Result, by_protocol
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.tables import Compound, Row, Table

_COSTS = {
    "network_calls": "network calls a sample",
    "seconds": "seconds for one sample alone",
    "flops": "inference FLOPs a sample",
}
_ROUNDING = 1e-6
# A call that is a little dearer, as with a router, still counts as a plain one.
_NEARLY_EQUAL = 1.02


class Contest(NamedTuple):
    """A contest has each way to sample at its best steps within one limit, and the best first."""

    limit: str
    calls: int
    results: list[Result]


class FewSteps:
    """The verdict on the `results` of one set of rows. `judged` are those of `generation`."""

    def __init__(self, comparison: Comparison, results: list[Result], judged: list[Result]) -> None:
        self._comparison = comparison
        self._generation = judged
        self._results = results

    @classmethod
    def all_of(cls, comparison: Comparison, results: list[Result]) -> list["FewSteps"]:
        """Return one for each protocol with a parallel sampler, that with most results first."""
        ranked = {method.label for method in comparison.ranking}
        own = [each for each in results if each.first.task == "few-step" and each.method in ranked]
        judged = [each for each in results if each.first.task == "generation"]
        sets = sorted(by_protocol(own), key=len, reverse=True)
        causal = {m.label for m in comparison.ranking if m.first.recipe.objective.pattern == CAUSAL}
        parallel = [alike for alike in sets if {each.method for each in alike} - causal]
        return [cls(comparison, alike, judged) for alike in parallel]

    def contests(self) -> Iterator[Contest]:
        """Yield the contests at equal calls, and at equal FLOPs where that changes the field."""
        cheapest_call = min(
            run.summary.inference_flops_by_loops[str(run.recipe.loop.max)] * run.recipe.model.length
            for run in (method.first for method in self._comparison.contenders)
        )
        for calls in STEPS:
            by_calls = self._within("network_calls", calls)
            by_flops = self._within("flops", calls * cheapest_call * _NEARLY_EQUAL)
            if by_calls:
                yield Contest(f"{calls} network calls", calls, by_calls)
            if by_flops and by_flops != by_calls:
                yield Contest(f"the FLOPs of {calls} plain calls", calls, by_flops)

    def _within(self, cost: str, most: float) -> list[Result]:
        best: dict[str, Result] = {}
        # With its cache, a causal model would win every contest of FLOPs, in one call a token.
        contenders = {method.label for method in self._comparison.contenders}
        for each in sorted((e for e in self._results if e.method in contenders), key=_nll):
            # The slack absorbs the rounding of a mean.
            if each.figure(cost).value <= most * (1 + 1e-9):
                best.setdefault(_label(each), each)
        return list(best.values())

    def headlines(self) -> Iterator[str]:
        """Yield one sentence for each limit that has rivals."""
        for contest in self.contests():
            best, *others = contest.results
            if not others:
                continue
            rival = next((each for each in others if not best.minus(each).resolved), others[0])
            gap = best.minus(rival)
            # An exact figure cannot be shown to beat a bound, so the samples must back it.
            leads_a_bound = not best.cell("bound") and any(each.cell("bound") for each in others)
            claim = "leads" if leads_a_bound else "is best"
            if not gap.resolved:
                claim = "leads, but that is not resolved"
            sentence = (
                f"Within {contest.limit}, {_label(best)} {claim}: its few-step NLL against "
                f"{_label(rival)} is {gap.cell.text} nats."
            )
            if leads_a_bound:
                sentence += " The figures of random orders are only upper bounds."
            if ratio := self._ratio(self._samples(best), contest.calls):
                sentence += (
                    f" At equal entropy, it has {ratio.value:.2f} times the perplexity of "
                    f"{self._comparison.baseline.label} with ancestral."
                )
            yield sentence

    def table_and_plots(self) -> list[Table | Plot]:
        rows = [self._row(contest, each) for contest in self.contests() for each in contest.results]
        notes = [
            "The few-step NLL is that of held-out text under the sampler itself, in nats a token. "
            f"Brackets hold {CONFIDENCE:.0%} intervals, as in the first verdict.",
            "That NLL punishes a method which gives up diversity on purpose. So the samples' "
            "perplexity / entropy stands beside it, where `generation` was evaluated alike. The "
            f"ratio is to {self._comparison.baseline.label} with ancestral, in as many steps as "
            "the limit has calls, at the temperature that gives the same entropy. Below 1 is "
            "better.",
            f"Protocol: {self._results[0].protocol}.",
        ]
        title = "The best method and sampler in few steps"
        return [Table("few-steps", title, rows, notes), self._frontier(), *self._plots()]

    def _row(self, contest: Contest, result: Result) -> Row:
        best = contest.results[0]
        row: Row = {
            "within": contest.limit,
            "method and sampler": _label(result),
            "calls": result.figure("network_calls").value,
            "few-step NLL": _over_runs(result, "nll"),
            "is": "a bound" if result.cell("bound") else "exact",
            "minus the best": None if result is best else result.minus(best).cell,
            "seeds": len(result.runs),
        }
        if samples := self._samples(result):
            figures = {key: _over_runs(samples, key) for key in ("perplexity", "entropy")}
            text = f"{figures['perplexity'].value:.0f} / {figures['entropy'].value:.2f}"
            row["samples"] = Compound(text, figures)
            row["ratio at equal entropy"] = self._ratio(samples, contest.calls)
        return row

    def _samples(self, result: Result) -> Result | None:
        """Return the judged samples of the same method under the same settings."""
        alike = [
            each
            for each in self._generation
            if (each.method, each.settings) == (result.method, result.settings | {"draws": None})
            and each.first.protocol["precision"] == "float64"
        ]
        return max(alike, key=lambda e: (len(e.runs), e.first.protocol["samples"]), default=None)

    def _ratio(self, samples: Result | None, steps: int) -> Mean | None:
        if samples is None:
            return None
        return _ratios(samples, self._generation, self._comparison.baseline.label).get(steps)

    def _frontier(self) -> Table:
        """List the exact results that no other beats in as few calls."""
        exact = [each for each in self._results if not each.cell("bound")]
        frontier: list[Result] = []
        for each in sorted(exact, key=lambda e: (e.figure("network_calls").value, _nll(e))):
            if not frontier or _nll(each) < _nll(frontier[-1]) - _ROUNDING:
                frontier.append(each)
        rows: list[Row] = [
            {
                "calls": each.figure("network_calls").value,
                "seconds": each.cell("seconds"),
                "method and sampler": _label(each),
                "exact NLL": _over_runs(each, "nll"),
                "minus the row before": each.minus(faster).cell if faster else None,
            }
            for faster, each in pairwise([None, *frontier])
            if each is not None
        ]
        note = (
            "No method with an exact NLL does better in as few calls. Seconds are for one sample."
        )
        return Table("speed-and-quality", "What to train for the speed that you need", rows, [note])

    def _plots(self) -> Iterator[Plot]:
        for cost, axis in _COSTS.items():
            curves = []
            measured = [each for each in self._results if each.cell(cost) is not None]
            if not measured:
                continue
            by_cost = sorted(measured, key=lambda each: each.figure(cost).value)
            for label in sorted(set(map(_label, by_cost))):
                line = [each for each in by_cost if _label(each) == label]
                costs = [each.figure(cost).value for each in line]
                nlls = [_over_runs(each, "nll") for each in line]
                curves.append(Curve(line[0].method, label, x=costs, y=nlls))
            png = line_plot(
                curves,
                self._comparison.palette,
                xlabel=axis,
                ylabel="few-step NLL (nats a token)",
                xscale="log",
            )
            yield Plot(f"few-steps-by-{cost}".replace("_", "-"), f"Quality against {axis}", png)


def _nll(result: Result) -> float:
    return result.figure("nll").value


def _label(result: Result) -> str:
    """Results that differ only in their steps share this label."""
    settings = result.settings
    parts = [result.method, settings["sampler"]]
    if result.trained_loops > 1:
        parts.append(f"S = {settings['loops']}")
    if settings["adaptive"] is not None:
        parts.append(f"adaptive = {settings['adaptive']}")
    return ", ".join(parts)


def _over_runs(result: Result, key: str) -> Mean:
    """Return the mean with its error over the runs alone, so that one run has none."""
    return mean([each.value for each in result.by_run(key)])


class Quality(NamedTuple):
    """These are the figures of one run's samples."""

    entropy: Mean
    perplexity: Mean


def equal_entropy_table(task: str, results: list[Result], comparison: Comparison) -> Table:
    diffusion = {method.label for method in comparison.ranking if method.is_diffusion}
    baseline = comparison.baseline.label
    rows = []
    for result in results:
        ratios = _ratios(result, results, baseline)
        if ratios and result.method in diffusion and result.settings["temperature"] == 1:
            row: Row = {
                "method": result.row_label(along="steps"),
                "steps": result.settings["steps"],
                "calls": result.figure("network_calls").value,
                "entropy": _over_runs(result, "entropy"),
                "perplexity": _over_runs(result, "perplexity"),
                "seeds": len(result.runs),
                "protocol": result.protocol if len(by_protocol(results)) > 1 else None,
            }
            for steps, ratio in ratios.items():
                row[f"ratio to {steps} steps"] = ratio or "outside its entropies"
            rows.append(row)
    notes = [
        f"A ratio is the row's perplexity over that of {baseline} with ancestral, at the "
        "temperature that gives it the same entropy. Below 1, the row is better.",
        "Errors are over the seeds of both, or over the samples if either has one seed.",
    ]
    return Table("equal-entropy", f"{task}: perplexity at equal entropy", rows, notes)


def _ratios(result: Result, results: Sequence[Result], baseline: str) -> dict[int, Mean | None]:
    """Return the ratio to the baseline's ancestral samples, by their steps. Those get none."""
    curves: dict[int, dict[int, list[Quality]]] = {}
    for each in results:
        settings = each.first.settings
        sampling = (settings.sampler, settings.loops, settings.adaptive, settings.top_p)
        is_usual = sampling == ("ancestral", each.trained_loops, None, 1)
        if is_usual and (each.method, each.protocol) == (baseline, result.protocol):
            if each is result:
                return {}
            by_seed = curves.setdefault(each.settings["steps"], {})
            for seed, quality in zip(each.runs, _qualities(each), strict=True):
                by_seed.setdefault(seed, []).append(quality)
    ratios = {}
    for steps, by_seed in sorted(curves.items()):
        if swept := [curve for curve in by_seed.values() if len(curve) > 1]:
            ratios[steps] = perplexity_ratio(_qualities(result), swept)
    return ratios


def _qualities(result: Result) -> list[Quality]:
    return list(map(Quality, result.by_run("entropy"), result.by_run("perplexity")))


def perplexity_ratio(ours: Sequence[Quality], curves: Sequence[Sequence[Quality]]) -> Mean | None:
    """Return a method's perplexity over the baseline's, or None if an entropy is off a curve.

    `ours` has one entry for each seed of the method, and `curves` one for each of the baseline.
    """
    gaps = [[_log_gap(quality, curve) for curve in curves] for quality in ours]
    if any(None in row for row in gaps):
        return None
    # [the method's seeds, the baseline's seeds, value and sampling error]
    table = np.array(gaps, dtype=float)
    values = table[..., 0]
    over_ours = mean(values.mean(1)).stderr
    over_theirs = mean(values.mean(0)).stderr
    if over_ours is None or over_theirs is None:
        error = float(table[..., 1].mean())
    else:
        error = math.hypot(over_ours, over_theirs)
    return exponential(Mean(float(values.mean()), None if math.isnan(error) else error))


def _log_gap(ours: Quality, curve: Sequence[Quality]) -> Mean | None:
    """The gap's error is the samples', with those of entropy and perplexity as independent."""
    entropy = ours.entropy.value
    for low, high in pairwise(sorted(curve, key=lambda point: point.entropy.value)):
        if low.entropy.value < entropy <= high.entropy.value:
            break
    else:
        return None
    rise = math.log(high.perplexity.value / low.perplexity.value)
    slope = rise / (high.entropy.value - low.entropy.value)
    level = math.log(low.perplexity.value) + slope * (entropy - low.entropy.value)
    gap = math.log(ours.perplexity.value) - level
    errors = []
    for point in (ours, high):
        if point.perplexity.stderr is None or point.entropy.stderr is None:
            return Mean(gap, None)
        errors += [point.perplexity.stderr / point.perplexity.value, slope * point.entropy.stderr]
    return Mean(gap, math.hypot(*errors))
