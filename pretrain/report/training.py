"""What training gave: the runs, their curves, their compute at each loop count, and samples."""

import logging
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from data_pipeline.errors import UserError
from pretrain.data.batches import Rows
from pretrain.data.layouts import FREE
from pretrain.evaluation.context import corpus_for, data_entropy
from pretrain.evaluation.statistics import Mean, mean
from pretrain.model import load
from pretrain.report.comparisons import Comparison, Method, run_label
from pretrain.report.plots import COLOURS, Curve, Plot, line_plot
from pretrain.report.runs import Run
from pretrain.report.tables import Cell, Row, Table
from pretrain.sampling.prompts import is_collapsed

logger = logging.getLogger(__name__)

# Up to this many methods, the plot also has their curves at fewer loops than S_max.
_FEW_METHODS = 6
_SAMPLING_STEPS = 64
_SAMPLE_CHARACTERS = 400


def runs_table(comparison: Comparison) -> Table:
    rows = []
    for method, run in comparison.all_runs:
        parent = run.record.parent
        _, nlls = run.curve(str(run.recipe.loop.max))
        by_corpus = run.validation.nll_by_corpus if run.finished else {}
        # Until the run is finished, its log is ahead of its summary.
        latest = {} if run.finished else run.log.last
        row: Row = {
            "method": method.label,
            "seed": run.recipe.seed,
            "state": run.folder.state,
            "step": latest.get("step", run.summary.steps),
            "planned steps": run.record.planned_steps,
            "val NLL": run.ranked.nll if run.finished else next(reversed(nlls), None),
            **{f"on {path}": nll for path, nll in by_corpus.items()},
            "folder": str(run.folder.path),
            "starts from": parent.checkpoint if parent else run.recipe.init_from,
        }
        rows.append(row)
    return Table("runs", "Every run, and where it stands", rows)


def nll_plot(comparison: Comparison) -> Iterator[Plot]:
    curves = []
    for method in comparison.ranking:
        counts = [loops for loops in _loop_counts(method) if loops != "0"]
        for loops in counts if len(comparison.ranking) <= _FEW_METHODS else counts[:1]:
            label = f"{method.label}, S = {loops}" if len(counts) > 1 else method.label
            label += " (bound)" if method.is_diffusion else ""
            flops, _ = method.first.curve(loops)
            by_seed = np.array([np.interp(flops, *run.curve(loops)) for run in method.runs])
            means = [mean(column) for column in by_seed.T]
            curves.append(Curve(method.label, label, flops, means, is_thin=loops != counts[0]))
    for method in comparison.begun:
        for run in (run for run in method.begun if not run.finished):
            flops, nlls = run.curve(str(run.recipe.loop.max))
            if flops:
                label = f"{run_label(method, run)} (unfinished)"
                curves.append(Curve(method.label, label, flops, [Mean(nll, None) for nll in nlls]))
    if not curves:
        return
    controls = {name: comparison.control(f"{name}_nll") for name in ("unigram", "bigram")}
    png = line_plot(
        curves,
        comparison.palette,
        levels={name: nll for name, nll in controls.items() if nll is not None},
        xlim=(0, 1.05 * max(curve.x[-1] for curve in curves)),
        xlabel="training FLOPs",
        ylabel="validation NLL (nats a token)",
    )
    note = "Earlier points lie in mid-schedule, so they are not the results of shorter runs."
    yield Plot("nll", "Validation NLL against training FLOPs", png, [note])


def _loop_counts(method: Method) -> list[str]:
    """Return the counts that all its runs were validated at, the deepest first."""
    tables = [run.validation.nll_by_loops for run in method.runs]
    return [loops for loops in reversed(tables[0]) if all(loops in table for table in tables)]


def matched_table(comparison: Comparison) -> Table:
    rows = []
    for method in comparison.ranking:
        summaries = [run.summary for run in method.runs]
        flops, own_flops, steps, tokens = (
            sum(getattr(summary, key) for summary in summaries) // len(summaries)
            for key in ("flops", "own_flops", "steps", "tokens")
        )
        for loops in _loop_counts(method):
            row: Row = {
                "method": method.label,
                "S": int(loops),
                "val NLL": mean([run.validation.nll_by_loops[loops] for run in method.runs]),
                "NLL is": _kind_of_nll(method.first),
                "multiplier": _multiplier(method, loops, comparison.baseline),
                "FLOPs": float(flops),
                "own FLOPs": float(own_flops) if own_flops < flops else None,
                "steps": steps,
                "tokens": tokens,
                "FLOPs/token": summaries[0].inference_flops_by_loops[loops],
                "seeds": len(summaries),
            }
            rows.append(row)
    notes = [
        "val NLL is in nats a token, with S loops, and S = 0 leaves the looped block out. Errors "
        "are over seeds, and leave out the noise of a bound's draws, which the seeds share.",
        f"multiplier: how many times fewer FLOPs reach the NLL of {comparison.baseline.label}"
        '; "never" means not within this budget. FLOPs/token: one forward pass at that S.',
    ]
    if any(method.best_epochs for method in comparison.ranking):
        notes.append("These NLLs are the last ones, also of the runs that have overfit.")
    for name in ("unigram", "bigram"):
        if nll := comparison.control(f"{name}_nll"):
            notes.append(f"The {name} model has an NLL of {nll:.3f}.")
    convention = comparison.baseline.first.recipe.budget.convention
    title = f"Training at {comparison.budget:.4g} FLOPs ({convention})"
    return Table("matched", title, rows, notes)


def _kind_of_nll(run: Run) -> str:
    if run.has_own_likelihood:
        return "its own"
    if not run.summary.val_nll_is_bound:
        return "exact"
    return "given the later turns" if run.record.later_tokens_in_sight else "a bound"


def _multiplier(method: Method, loops: str, baseline: Method) -> Cell:
    if method is baseline:
        return "baseline"
    if not baseline.runs:
        return None
    goal = baseline.val_nll
    curves = [run.curve(loops) for run in method.runs]
    reached = [_flops_to_reach(flops, nlls, goal) for flops, nlls in curves if min(nlls) <= goal]
    if not reached:
        return "never"
    if len(reached) < len(curves):
        return f"{len(reached)} of {len(curves)} seeds reach it"
    multiplier = mean(fmean(run.summary.flops for run in baseline.runs) / np.array(reached))
    if any(nlls[0] <= goal for _, nlls in curves):
        # Below the goal at its first validation, a run got there at some unknown time before.
        return f"at least {multiplier.value:.2f}"
    return multiplier


def _flops_to_reach(flops: Sequence[float], nlls: Sequence[float], goal: float) -> float:
    """Return where the curve first falls to the goal, by straight lines between validations."""
    index = next(index for index, nll in enumerate(nlls) if nll <= goal)
    if index == 0:
        return flops[0]
    share = (nlls[index - 1] - goal) / (nlls[index - 1] - nlls[index])
    return flops[index - 1] + share * (flops[index] - flops[index - 1])


def samples_table(comparison: Comparison, count: int, device: str | None) -> Table:
    logger.info("drawing %d samples from each leading method, for the report", count)
    rows: list[Row] = []
    for method in comparison.ranking[:COLOURS]:
        try:
            rows.append({"method": method.label, **_sampled(method.first, count, device)})
        except UserError as error:
            rows.append({"method": method.label, "sample": f"({error})"})
    note = (
        f"The first of {count} float64 samples from each leading method's first run, with "
        f"{_SAMPLING_STEPS} steps for diffusion."
    )
    return Table("samples", "Samples", rows, [note])


def _sampled(run: Run, count: int, device: str | None) -> Row:
    model = load(run.folder.path, device)
    layout = model.config.layout
    needs_prompts = layout in ("prompted", "chat", "fixed")
    real = None
    try:
        corpus = corpus_for(model, run.folder)
    except UserError:
        if needs_prompts:
            return {"sample": "(its prompts are in the run's data, which is not here)"}
    else:
        real = data_entropy(corpus) if layout == "packed" else None
    if needs_prompts:
        batch = Rows(corpus, "validation", seed=0).read(np.arange(count))
        rows = np.where(batch.corruptible, FREE, batch.x0)
    else:
        rows = np.tile(model.row_for(prompt="", infill=""), (count, 1))
    samples = model.complete(rows, range(count), model.sampling(steps=_SAMPLING_STEPS), seed=0)
    entropy = mean([sample.entropy for sample in samples])
    return {
        "entropy": entropy,
        "data's entropy": real,
        "collapsed": None if real is None else is_collapsed(entropy.value, real),
        "sample": samples[0].text[:_SAMPLE_CHARACTERS],
    }
