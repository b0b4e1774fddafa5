"""The search for each method's learning rate, on the seeds that all its rates share."""

from pretrain.evaluation.statistics import mean
from pretrain.report.groups import Group
from pretrain.report.tables import Cell, Table


def search_table(group: Group) -> Table:
    searched = [method for method in group.methods if method.trials]
    rates = sorted({each.lr for method in searched for each in (method, *method.trials)})
    rows: list[dict[str, Cell]] = []
    for method in searched:
        tried = (method, *method.trials)
        shared = set.intersection(*({run.recipe.seed for run in each.runs} for each in tried))
        nlls = {}
        for each in tried:
            runs = [run for run in each.runs if not shared or run.recipe.seed in shared]
            nlls[each.lr] = mean([run.ranked.nll for run in runs])
        best = min(nlls, key=lambda lr: nlls[lr].value)
        warnings = []
        if best == max(nlls):
            warnings.append("the highest rate is the best")
        elif best == min(nlls):
            warnings.append("the lowest rate is the best")
        if best != method.lr:
            warnings.append(f"{best:g} did better than the chosen rate")
        if not shared:
            warnings.append("the rates share no seed, so chance is part of their gaps")
        rows.append(
            {
                "method": method.label,
                **{f"{lr:g}": nlls.get(lr, "") for lr in rates},
                "chosen": f"{method.lr:g}",
                "warning": "; ".join(warnings) or None,
            }
        )
    note = "The rate with the most seeds counts as the chosen one, and stands for the method."
    return Table("search", "Validation NLL by learning rate", rows, [note])
