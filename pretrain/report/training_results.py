"""What training recorded: the FLOP-matched table, the curves, and the compute multiplier."""

from collections.abc import Iterator, Sequence
from functools import partial
from statistics import fmean

import numpy as np

from pretrain.evaluation.statistics import mean
from pretrain.report.groups import Group, Method
from pretrain.report.plots import Curve, Plot, line_plot
from pretrain.report.runs import Run
from pretrain.report.tables import Cell, Table

FEW_METHODS = 6


def _loop_counts(method: Method) -> list[str]:
    """The deepest first. Runs of version 0.1.0 have no S = 0, so a method may lack it."""
    tables = [run.summary["val_nll_by_loops"] for run in method.runs]
    return [loops for loops in reversed(tables[0]) if all(loops in table for table in tables)]


def history(run: Run, loops: str) -> tuple[list[float], list[float]]:
    """The FLOPs and the NLL at each validation so far."""
    own = [each for each in run.log.validations if loops in each.nll_by_loops]
    if run.finished and not own:
        return [float(run.summary["flops"])], [run.summary["val_nll_by_loops"][loops]]
    return [each.flops for each in own], [each.nll_by_loops[loops] for each in own]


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
    if not baseline.finished:
        return None
    goal = baseline.val_nll
    cost = fmean(run.summary["flops"] for run in baseline.runs)
    histories = [history(run, loops) for run in method.runs]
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


def _kind(run: Run) -> str:
    summary = run.summary
    if run.has_own_likelihood:
        return "its own"
    if not summary["val_nll_is_bound"]:
        return "exact"
    if summary.get("later_tokens_in_sight"):
        return "given the later turns"
    return "a bound, given the length" if summary["val_nll_is_given_length"] else "a bound"


def matched_table(group: Group) -> Table:
    rows: list[dict[str, Cell]] = []
    for method in group.ranking:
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
                    "NLL is": _kind(method.runs[0]),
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
    unigram = group.control("unigram_nll")
    yield f"val NLL is in nats a token, with S loops; the unigram model has {unigram:.3f}."
    bigram = group.control("bigram_nll")
    if bigram is not None:
        yield f"The bigram model, a table of counts, has {bigram:.3f}."
    if any("0" in _loop_counts(method) for method in group.methods):
        yield "S = 0 leaves the looped block out. If that costs little, the loops have no job."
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


def folders_table(group: Group) -> Table:
    rows: list[dict[str, Cell]] = []
    for method in group.begun:
        for run in method.runs:
            parent = run.summary["parent"]
            rows.append(
                {
                    "method": method.label,
                    "seed": run.recipe.seed,
                    "folder": str(run.folder.path),
                    "starts from": parent["checkpoint"] if parent else run.recipe.init_from,
                }
            )
    return Table("runs", "The runs", rows)


def by_corpus_table(group: Group) -> Table:
    rows: list[dict[str, Cell]] = []
    for method in group.ranking:
        tables = [run.summary["val_nll_by_corpus"] for run in method.runs]
        # The seeds may have found the same corpora in different places.
        if tables[0] and all(tables):
            by_corpus = zip(*(table.values() for table in tables), strict=True)
            rows.append(
                {"method": method.label, **dict(zip(tables[0], map(mean, by_corpus), strict=True))}
            )
    return Table("by-corpus", "Validation NLL on each corpus of the mixture", rows)


def _curve_over_seeds(label: str, method: Method, loops: str, *, main: bool) -> Curve:
    histories = [history(run, loops) for run in method.runs]
    x, _ = histories[0]
    by_seed = np.array([np.interp(x, flops, nlls) for flops, nlls in histories])
    return Curve.of(label, x=x, y=[mean(column) for column in by_seed.T], main=main)


def nll_curves(group: Group) -> list[Curve]:
    """Fewer loops than S_max are drawn too, while there are few methods."""
    curves = []
    for method in group.ranking:
        counts = [loops for loops in _loop_counts(method) if loops != "0"]
        bound = " (bound)" if method.runs[0].summary["val_nll_is_bound"] else ""
        for loops in counts if len(group.methods) <= FEW_METHODS else counts[:1]:
            label = f"{method.label}, S = {loops}" if len(counts) > 1 else method.label
            curves.append(_curve_over_seeds(label + bound, method, loops, main=loops == counts[0]))
    for label, run in group.unfinished:
        flops, nlls = history(run, str(run.recipe.loop.max))
        if flops:
            curves.append(Curve(f"{label} (unfinished)", x=flops, y=nlls))
    return curves


def nll_plot(group: Group) -> Iterator[Plot]:
    curves = nll_curves(group)
    if not curves:
        return
    controls = {name: group.control(f"{name}_nll") for name in ("unigram", "bigram")}
    png = line_plot(
        curves,
        group.palette,
        levels={name: nll for name, nll in controls.items() if nll is not None},
        xlabel="training FLOPs",
        ylabel="validation NLL (nats a token)",
    )
    note = "Earlier points lie in mid-schedule, so they are not the results of shorter runs."
    yield Plot("nll", "Validation NLL against training FLOPs", png, [note])


def health_plots(group: Group) -> Iterator[Plot]:
    losses = []
    norms = []
    for method in group.begun:
        for run in (run for run in method.runs if run.log.stretches):
            label = method.label + (f", seed {run.recipe.seed}" if method.runs[1:] else "")
            flops, lines, loss_sums, grad_norms = np.array(run.log.stretches).T
            losses.append(
                Curve(label, x=flops.tolist(), y=(loss_sums / lines).tolist(), main=False)
            )
            norms.append(Curve(label, x=flops.tolist(), y=grad_norms.tolist(), main=False))
    if not losses:
        return
    plot = partial(line_plot, palette=group.palette, xlabel="training FLOPs")
    note = "Each method has a loss of its own, so compare the curves' shapes, and not their levels."
    yield Plot("loss", "Training loss", plot(losses, ylabel="mean training loss"), [note])
    png = plot(norms, ylabel="largest gradient norm, before clipping", yscale="log")
    yield Plot("gradient-norm", "Gradient norm", png)
