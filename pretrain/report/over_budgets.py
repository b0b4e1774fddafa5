"""Each method's gap to the baseline against training FLOPs, where runs have several budgets."""

from collections.abc import Iterator, Sequence

from pretrain.report.groups import Group
from pretrain.report.intervals import CONFIDENCE, Difference, difference
from pretrain.report.plots import Curve, Plot, line_plot, literal
from pretrain.report.tables import Cell, Table

_NAME = "gaps-by-budget"

# By a method's label, and then by the budget.
Gaps = dict[str, dict[float, Difference]]


def over_budgets(groups: Sequence[Group]) -> Iterator[Table | Plot]:
    """Only methods of one budget are ever subtracted. A label joins the budgets' gaps."""
    for series in _series(groups):
        gaps = _gaps(series)
        if all(len(own) < 2 for own in gaps.values()):
            continue
        first = series[0].baseline.runs[0]
        baseline = first.recipe.name
        title = f"The gap to {baseline} against training FLOPs, on {first.corpora}"
        png = line_plot(
            [_curve(label, own) for label, own in gaps.items()],
            series[0].palette,
            levels={baseline: 0.0},
            xscale="log",
            xlabel="training FLOPs",
            ylabel=literal(f"validation NLL minus that of {baseline}"),
        )
        note = (
            f"Validation NLL in nats a token, with {CONFIDENCE:.0%} intervals. Below zero, a "
            f"method beats {baseline} at the same budget."
        )
        yield Plot(_NAME, title, png, [note])
        yield Table(_NAME, title, _rows(gaps), [note])


def _budget(group: Group) -> float:
    return float(group.baseline.runs[0].summary["budget_flops"])


def _series(groups: Sequence[Group]) -> list[list[Group]]:
    """Groups that have one baseline, and whose terms differ in the budget alone."""
    series: dict[str, list[Group]] = {}
    for group in sorted(groups, key=_budget):
        run = group.baseline.runs[0]
        if run.finished and not group.unmatched and not run.summary.get("likelihood_problem"):
            terms = run.terms | {"budget": None}
            series.setdefault(repr([run.recipe.name, terms]), []).append(group)
    return list(series.values())


def _gaps(series: Sequence[Group]) -> Gaps:
    """A bound's distance from an exact NLL is no gap between the models, so it is left out."""
    gaps: Gaps = {}
    for group in series:
        baseline = group.baseline
        for method in group.ranking:
            if method is not baseline and method.is_diffusion == baseline.is_diffusion:
                gaps.setdefault(method.label, {})[_budget(group)] = difference(method, baseline)
    return gaps


def _curve(label: str, gaps: dict[float, Difference]) -> Curve:
    return Curve(
        label,
        x=list(gaps),
        y=[gap.value for gap in gaps.values()],
        errors=[gap.margin or 0.0 for gap in gaps.values()],
    )


def _rows(gaps: Gaps) -> list[dict[str, Cell]]:
    budgets = sorted({budget for own in gaps.values() for budget in own})
    rows = []
    for label, own in gaps.items():
        row: dict[str, Cell] = {"method": label}
        for budget in budgets:
            row[f"{budget:.6g} FLOPs"] = own[budget].cell if budget in own else None
        rows.append(row)
    return rows
