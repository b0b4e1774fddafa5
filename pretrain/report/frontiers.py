"""What the papers leave open: quality at equal inference cost, and at equal entropy."""

from collections.abc import Iterator, Sequence

import numpy as np

from pretrain.evaluation.statistics import Mean
from pretrain.report.palette import Palette
from pretrain.report.plots import Curve, Plot, line_plot, panel_plot
from pretrain.report.results import (
    as_evaluated,
    by_protocol,
    by_run,
    figure_of,
    protocol_note,
    sampler_of,
    steps_of,
    told_apart,
)
from pretrain.report.seeds import Labelled, Result
from pretrain.report.tables import Cell, Table

LEVELS = 5
_COSTS = {"flops": "inference FLOPs a sample", "seconds": "seconds a sample"}


def frontier(results: Sequence[Result], cost: str) -> list[Result]:
    """The results that no cheaper one beats. Cooled or collapsed samples would win unfairly."""
    best: list[Result] = []
    for result in sorted(results, key=lambda result: (result[cost], result["perplexity"])):
        protocol = result["protocol"]
        fair = protocol["temperature"] == protocol["top_p"] == 1 and not result["collapsed"]
        if fair and (not best or result["perplexity"] < best[-1]["perplexity"]):
            best.append(result)
    return best


def _curve(label: str, results: Sequence[Result], x: str) -> Curve:
    perplexities = [figure_of(result, "perplexity") for result in results]
    return Curve.of(label, x=[result[x] for result in results], y=perplexities)


def _equal_cost(members: Sequence[Labelled], cost: str, palette: Palette) -> Iterator[Table | Plot]:
    frontiers = {label: frontier(results, cost) for label, results in by_run(members).items()}
    costs = [result[cost] for results in frontiers.values() for result in results]
    if not costs:
        return
    rows: list[dict[str, Cell]] = []
    # Rounding must not put the first level under the cheapest result.
    levels = np.geomspace(min(costs), max(costs), LEVELS).clip(min(costs), max(costs))
    for level in np.unique(levels):
        for label, results in frontiers.items():
            if affordable := [result for result in results if result[cost] <= level]:
                best = affordable[-1]
                rows.append(
                    {
                        f"at most ({_COSTS[cost]})": float(level),
                        "run": label,
                        "sampler": sampler_of(best),
                        "loops": best["mean_loops"],
                        "network calls": best["network_calls"],
                        "perplexity": Mean(best["perplexity"], best["perplexity_stderr"]),
                        "entropy": Mean(best["entropy"], best["entropy_stderr"]),
                    }
                )
    notes = [
        "The best of the evaluated loops x steps, at temperature 1 and without collapse.",
        protocol_note(members[0][1]),
    ]
    if cost == "seconds":
        notes.append("Seconds compare only if all runs were evaluated alike, on one machine.")
    curves = [_curve(label, results, cost) for label, results in frontiers.items() if results]
    title = f"The best generative perplexity for the {_COSTS[cost]}"
    yield Table(f"equal-{cost}", title, rows, notes)
    yield Plot(
        f"equal-{cost}",
        title,
        line_plot(
            curves,
            palette,
            xlabel=_COSTS[cost],
            ylabel="generative perplexity",
            xscale="log",
            yscale="log",
        ),
    )


def _entropy_curves(members: Sequence[Labelled], steps: int) -> Iterator[Curve]:
    """A line joins the results that differ in temperature alone."""
    runs = by_run(told_apart(members, "temperature", "steps"))
    for label, results in runs.items():
        if shown := [result for result in results if steps_of(result) in (steps, None)]:
            yield _curve(label, sorted(shown, key=lambda r: r["entropy"]), "entropy")


def entropy_panels(members: Sequence[Labelled]) -> dict[str, list[Curve]]:
    """One for each step count, or for those with a temperature curve if there are any.

    A sampler that sets its own pace is shown in all.
    """
    counts = sorted({steps for _, result in members if (steps := steps_of(result))})
    panels = {f"steps: {n or 'any'}": list(_entropy_curves(members, n)) for n in counts or [0]}
    swept = {title: curves for title, curves in panels.items() if any(len(c.x) > 1 for c in curves)}
    return swept or panels


def _entropy_plot(members: Sequence[Labelled], baseline: str, palette: Palette) -> Plot:
    panels = entropy_panels(members)
    baseline = as_evaluated(members, baseline)
    swept = len({r["protocol"]["temperature"] for r in by_run(members).get(baseline, [])}) > 1
    notes = [
        "Lines join temperatures. A method beats a cooled baseline only if it lies below its line."
        if swept
        else f"For the baseline's curve, evaluate {baseline} with --temperatures 0.6 0.8 1.",
        f"The data's entropy is {members[0][1]['data_entropy']:.2f}.",
    ]
    png = panel_plot(
        panels,
        palette,
        xlabel="sample entropy (nats)",
        ylabel="generative perplexity",
        yscale="log",
    )
    return Plot("perplexity-entropy", "Generative perplexity against entropy", png, notes)


def open_questions(
    results: Sequence[Labelled], baseline: str, palette: Palette
) -> Iterator[Table | Plot]:
    for members in by_protocol(results):
        for cost in _COSTS:
            yield from _equal_cost(members, cost, palette)
        yield _entropy_plot(members, baseline, palette)
