"""What training recorded: the FLOP-matched table, the curves, and the compute multiplier."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pretrain.evaluation.statistics import mean
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.runs import Group, Method, Run
from pretrain.report.tables import Cell, Table


def _loop_counts(method: Method) -> list[str]:
    return list(reversed(method.runs[0].summary["val_nll_by_loops"]))


def _history(run: Run, loops: str) -> tuple[list[float], list[float]]:
    lines = [
        line
        for line in run.folder.metrics()
        if line.get("val_nll_by_loops", {}).get(loops) is not None
    ]
    if not lines:
        return [float(run.summary["flops"])], [run.summary["val_nll_by_loops"][loops]]
    return [float(line["flops"]) for line in lines], [
        line["val_nll_by_loops"][loops] for line in lines
    ]


def flops_to_reach(flops: Sequence[float], nlls: Sequence[float], goal: float) -> float | None:
    """Where the curve first falls to the goal, by straight lines between validations."""
    index = next((index for index, nll in enumerate(nlls) if nll <= goal), None)
    if not index:
        return None if index is None else flops[0]
    share = (nlls[index - 1] - goal) / (nlls[index - 1] - nlls[index])
    return flops[index - 1] + share * (flops[index] - flops[index - 1])


def _multiplier(method: Method, loops: str, baseline: Method) -> Cell:
    goal, cost = (
        np.mean([float(run.summary[key]) for run in baseline.runs]) for key in ("val_nll", "flops")
    )
    histories = [_history(run, loops) for run in method.runs]
    reached = [flops for history in histories if (flops := flops_to_reach(*history, float(goal)))]
    if len(reached) < len(histories):
        return f"{len(reached)} of {len(histories)} seeds reach it" if reached else "never"
    multiplier = mean(cost / np.array(reached))
    # Already below the goal at its first validation, a run got there at some unknown time before.
    return (
        f"at least {multiplier.value:.2f}"
        if any(nlls[0] <= goal for _, nlls in histories)
        else multiplier
    )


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
        for loops in _loop_counts(method):
            rows.append(
                {
                    "method": method.label,
                    "S": int(loops),
                    "val NLL": mean([summary["val_nll_by_loops"][loops] for summary in summaries]),
                    "NLL is": _kind(summaries[0]),
                    "multiplier": "baseline"
                    if method is group.baseline
                    else _multiplier(method, loops, group.baseline),
                    "FLOPs": float(spent["flops"]),
                    "own FLOPs": float(spent["own_flops"])
                    if spent["own_flops"] < spent["flops"]
                    else None,
                    "steps": spent["steps"],
                    "tokens": spent["tokens"],
                    "FLOPs/token": float(summaries[0]["inference_flops_by_loops"][loops]),
                    "seeds": len(summaries),
                }
            )
    first = group.baseline.runs[0].summary
    unigram = first["unigram_nll"]
    unlearned = ", ".join(method.label for method in group.methods if method.val_nll >= unigram)
    notes = [
        f"val NLL is in nats a token, with S loops; the unigram model has {unigram:.3f}.",
        *[f"NO BETTER THAN UNIGRAM: {unlearned}. Their ranks say little."] * bool(unlearned),
        "Errors are over seeds. They leave out the noise of a bound's draws, which the seeds "
        "share; `pretrain eval RUN nll` measures that."
        if any(len(method.runs) > 1 for method in group.methods)
        else "With one seed, small differences may be chance.",
        f"multiplier: how many times fewer FLOPs reach the final NLL of {group.baseline.label}; "
        '"never" means not within this budget.',
        "FLOPs/token: one forward pass at that S.",
        *[group.apart] * bool(group.apart),
    ]
    if len({m.runs[0].summary["val_nll_is_given_length"] for m in group.methods}) > 1:
        notes.append(
            "NOT EQUAL TERMS: on padded rows a diffusion model sees where each row ends, and an "
            "autoregressive one pays for that. Packed data compares them fairly."
        )
    return Table(
        "matched",
        f"Training at {first['budget_flops']:.4g} FLOPs ({first['convention']})",
        rows,
        notes,
    )


def nll_curves(group: Group) -> list[Curve]:
    curves = []
    for colour, method in enumerate(group.methods):
        counts = _loop_counts(method)
        for loops in counts:
            histories = [_history(run, loops) for run in method.runs]
            x = histories[0][0]
            means = [mean(column) for column in np.array([np.interp(x, *h) for h in histories]).T]
            label = method.label + f", S = {loops}" * (len(counts) > 1)
            label += " (bound)" * method.runs[0].summary["val_nll_is_bound"]
            errors = [m.stderr or 0.0 for m in means]
            curves.append(
                Curve(label, colour, x, [m.value for m in means], errors, loops == counts[0])
            )
    return curves


def nll_plot(group: Group) -> Plot:
    unigram = ("unigram", group.baseline.runs[0].summary["unigram_nll"])
    png = line_plot(
        nll_curves(group), unigram, xlabel="training FLOPs", ylabel="validation NLL (nats a token)"
    )
    note = "Earlier points lie in mid-schedule, so a multiplier is not that of a shorter run."
    return Plot("nll", "Validation NLL against training FLOPs", png, [note])
