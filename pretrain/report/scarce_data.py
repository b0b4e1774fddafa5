"""Where each recipe wins as budgets grow on the same text."""

from collections.abc import Iterator, Sequence

import pandas as pd

from pretrain.evaluation.statistics import mean
from pretrain.planning.repetition import borne_epochs
from pretrain.report.comparisons import Comparison
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.tables import Row, Table

_TITLE = "Each recipe's best within a budget, on repeated data"
_NOTE = (
    "A budget is given as the most epochs that any method got for it. A point is the recipe's "
    "lowest validation NLL, at any of its settings and at that budget or a smaller one. A "
    "diffusion model's is a bound."
)


def best_by_epochs(comparisons: Sequence[Comparison]) -> Iterator[Plot | Table]:
    table = pd.DataFrame(
        {
            "terms": repr(each.baseline.first.key | {"budget": None}),
            "budget": each.budget,
            "epochs": max(rival.first.summary.epochs for rival in each.ranking),
            "recipe": method.first.recipe.name,
            "nll": method.val_nll,
            "method": method,
        }
        for each in comparisons
        if not each.unmatched
        for method in each.ranking
        if not method.first.summary.likelihood_problem
    )
    has_series = not table.empty and table.groupby("terms")["budget"].nunique().max() > 1
    if not has_series or table["epochs"].max() <= borne_epochs(is_diffusion=False):
        return
    curves = []
    rows: list[Row] = []
    by_budget = table.sort_values(["budget", "nll"]).drop_duplicates(["terms", "recipe", "budget"])
    for (_, recipe), own in by_budget.groupby(["terms", "recipe"]):
        methods = list(own["method"])
        best = [min(methods[: n + 1], key=lambda each: each.val_nll) for n in range(len(own))]
        nlls = [mean([run.ranked.nll for run in method.runs]) for method in best]
        run = methods[0].first
        tokens = run.recipe.data.unique_tokens
        data = f"{tokens:,} tokens" if tokens else run.corpora
        curves.append(Curve(recipe, f"{recipe}, {data}", list(own["epochs"]), nlls))
        rows += [
            {"data": data, "epochs": round(epochs), "method": method.label, "val NLL": nll}
            for epochs, method, nll in zip(own["epochs"], best, nlls, strict=True)
        ]
    png = line_plot(
        curves,
        palette=sorted(set(table["recipe"])),
        xscale="log",
        xlabel="budget in epochs",
        ylabel="best validation NLL (nats a token)",
    )
    yield Plot("scarce-data", _TITLE, png, [_NOTE])
    yield Table("scarce-data", _TITLE, rows, [_NOTE])
