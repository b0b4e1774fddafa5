"""What training recorded: the FLOP-matched table, the curves, and the compute multiplier."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from pretrain.evaluation.statistics import mean
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.runs import Group, Method, Run
from pretrain.report.tables import Cell, Table


def _loop_counts(method: Method) -> list[str]:
    """The deepest first. Runs of version 0.1.0 have no S = 0, so a method may lack it."""
    tables = [run.summary["val_nll_by_loops"] for run in method.runs]
    return [loops for loops in reversed(tables[0]) if all(loops in table for table in tables)]


def _history(run: Run, loops: str) -> tuple[list[float], list[float]]:
    lines = [
        line
        for line in run.folder.metrics()
        if line.get("val_nll_by_loops", {}).get(loops) is not None
    ]
    if not lines:
        return [float(run.summary["flops"])], [run.summary["val_nll_by_loops"][loops]]
    flops = [float(line["flops"]) for line in lines]
    nlls = [line["val_nll_by_loops"][loops] for line in lines]
    return flops, nlls


def flops_to_reach(flops: Sequence[float], nlls: Sequence[float], goal: float) -> float | None:
    """Where the curve first falls to the goal, by straight lines between validations."""
    index = next((index for index, nll in enumerate(nlls) if nll <= goal), None)
    if index is None:
        return None
    if index == 0:
        return flops[0]
    share = (nlls[index - 1] - goal) / (nlls[index - 1] - nlls[index])
    return flops[index - 1] + share * (flops[index] - flops[index - 1])


def _multiplier(method: Method, loops: str, baseline: Method) -> Cell:
    if method is baseline:
        return "baseline"
    goal = baseline.val_nll
    cost = fmean(run.summary["flops"] for run in baseline.runs)
    histories = [_history(run, loops) for run in method.runs]
    needed = [flops_to_reach(flops, nlls, goal) for flops, nlls in histories]
    reached = [flops for flops in needed if flops is not None]
    if not reached:
        return "never"
    if len(reached) < len(histories):
        return f"{len(reached)} of {len(histories)} seeds reach it"
    multiplier = mean(cost / np.array(reached))
    if any(nlls[0] <= goal for _, nlls in histories):
        # Below the goal at its first validation, a run got there at some unknown time before.
        return f"at least {multiplier.value:.2f}"
    return multiplier


def _kind(summary: dict[str, Any]) -> str:
    if not summary["val_nll_is_bound"]:
        return "exact"
    return "a bound, given the length" if summary["val_nll_is_given_length"] else "a bound"


def matched_table(group: Group) -> Table:
    rows: list[dict[str, Cell]] = []
    for method in sorted(group.methods, key=lambda method: method.val_nll):
        summaries = [run.summary for run in method.runs]
        spent = {
            key: sum(s[key] for s in summaries) // len(summaries)
            for key in ("flops", "own_flops", "steps", "tokens")
        }
        own_flops = float(spent["own_flops"]) if spent["own_flops"] < spent["flops"] else None
        for loops in _loop_counts(method):
            rows.append(
                {
                    "method": method.label,
                    "S": int(loops),
                    "val NLL": mean([summary["val_nll_by_loops"][loops] for summary in summaries]),
                    "NLL is": _kind(summaries[0]),
                    "multiplier": _multiplier(method, loops, group.baseline),
                    "FLOPs": float(spent["flops"]),
                    "own FLOPs": own_flops,
                    "steps": spent["steps"],
                    "tokens": spent["tokens"],
                    "FLOPs/token": float(summaries[0]["inference_flops_by_loops"][loops]),
                    "seeds": len(summaries),
                }
            )
    first = group.baseline.runs[0].summary
    title = f"Training at {first['budget_flops']:.4g} FLOPs ({first['convention']})"
    return Table("matched", title, rows, list(_matched_notes(group)))


def _matched_notes(group: Group) -> Iterator[str]:
    unigram = group.baseline.runs[0].summary["unigram_nll"]
    yield f"val NLL is in nats a token, with S loops; the unigram model has {unigram:.3f}."
    bigram = group.baseline.runs[0].summary.get("bigram_nll")
    if bigram is not None:
        yield f"The bigram model, a table of counts, has {bigram:.3f}."
    if any("0" in _loop_counts(method) for method in group.methods):
        yield "S = 0 leaves the looped block out. If that costs little, the loops have no job."
    unlearned = [method.label for method in group.methods if method.val_nll >= unigram]
    if unlearned:
        yield f"NO BETTER THAN UNIGRAM: {', '.join(unlearned)}. Their ranks say little."
    if any(len(method.runs) > 1 for method in group.methods):
        yield (
            "Errors are over seeds. They leave out the noise of a bound's draws, which the seeds "
            "share; `pretrain eval RUN nll` measures that."
        )
    else:
        yield "With one seed, small differences may be chance."
    yield (
        f"multiplier: how many times fewer FLOPs reach the final NLL of {group.baseline.label}; "
        '"never" means not within this budget.'
    )
    yield "FLOPs/token: one forward pass at that S."
    if group.apart:
        yield group.apart
    if len({method.runs[0].summary["val_nll_is_given_length"] for method in group.methods}) > 1:
        yield (
            "NOT EQUAL TERMS: on padded rows a diffusion model sees where each row ends, and an "
            "autoregressive one pays for that. Packed data compares them fairly."
        )


def nll_curves(group: Group) -> list[Curve]:
    curves = []
    for colour, method in enumerate(group.methods):
        counts = [loops for loops in _loop_counts(method) if loops != "0"]
        for loops in counts:
            histories = [_history(run, loops) for run in method.runs]
            x, _ = histories[0]
            by_seed = np.array([np.interp(x, flops, nlls) for flops, nlls in histories])
            means = [mean(column) for column in by_seed.T]
            label = method.label
            if len(counts) > 1:
                label += f", S = {loops}"
            if method.runs[0].summary["val_nll_is_bound"]:
                label += " (bound)"
            y = [each.value for each in means]
            errors = [each.stderr or 0.0 for each in means]
            curves.append(Curve(label, colour, x=x, y=y, errors=errors, main=loops == counts[0]))
    return curves


def nll_plot(group: Group) -> Plot:
    unigram = ("unigram", group.baseline.runs[0].summary["unigram_nll"])
    png = line_plot(
        nll_curves(group), unigram, xlabel="training FLOPs", ylabel="validation NLL (nats a token)"
    )
    note = "Earlier points lie in mid-schedule, so a multiplier is not that of a shorter run."
    return Plot("nll", "Validation NLL against training FLOPs", png, [note])
