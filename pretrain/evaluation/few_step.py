"""The NLL of held-out rows under the T-step sampler itself. `sampling/scoring.py` has the method.

It needs no judge, and a lower temperature cannot flatter it, so it is always taken at 1.
"""

import math
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from pretrain.data.batches import Batch
from pretrain.data.layouts import FREE
from pretrain.draws import Draws, Floats, Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import grid
from pretrain.evaluation.held_out import document_groups, length_nlls
from pretrain.evaluation.nll import answer_figures, likelihood_figures, rows_protocol
from pretrain.evaluation.statistics import mean_over_groups
from pretrain.flops import Accountant
from pretrain.formats.model_folder import ModelConfig
from pretrain.model import Model
from pretrain.noise.interface import NoiseKind
from pretrain.sampling.process import PartialRows, Sampling
from pretrain.sampling.scoring import Scoring

ROWS = 1024
STEPS = (4, 16)
COMPARED_ROWS = 256
COMPARED_SAMPLES = 64
_TIMED_ROWS = 3
_SAMPLERS = ("ancestral", "spread")
# The other methods' entropies should lie among the baseline's.
_BASELINE_TEMPERATURES = "0.8 0.9 1 1.1"


def evaluate(context: Context) -> Result:
    """The last step count's figures are also given at the top level."""
    at_one = replace(context.options, temperatures=[1.0], top_p=None, precision=None)
    settings = grid(replace(context, options=at_one), STEPS)
    results = [_measure(context, sampling) for sampling in settings]
    return results[-1] | {"results": results}


def score_rows(model: Model, batch: Batch, sampling: Sampling, draws: Draws) -> Floats:
    """Return [5, B]: each row's NLL, its calls, loops and FLOPs, and its filler's NLL."""
    batch = model.objective.in_blocks(batch)
    free = batch.corruptible.copy()
    if model.config.network.causal:
        # As in `nll`, a row's first token is certain.
        free[:, 0] = False
    scoring = Scoring(model.network, PartialRows(batch.x0, free, batch.attended), draws, sampling)
    model.noise.fill(scoring)
    nlls = scoring.nlls.sum(1) + length_nlls(batch, model.config.row_lengths)
    flops = [float(model.flops_of(scoring, row)) for row in range(len(free))]
    filler_nlls = (scoring.nlls * (0 if batch.filler is None else batch.filler)).sum(1)
    return np.stack([nlls, scoring.calls, scoring.loops, flops, filler_nlls])


def _measure(context: Context, sampling: Sampling) -> Result:
    model = context.model
    corpus = context.corpus
    rows, count = context.held_out(ROWS)
    is_exact = model.noise.sampler(sampling.sampler).has_one_path
    paths = 1 if is_exact else context.options.draws or 1

    def draws_of(numbers: Ints, path: int) -> Draws:
        return Draws(context.options.seed, step=0, rows=numbers * paths + path, batch_size=count)

    def measure(chosen: list[int]) -> list[list[float]]:
        numbers = np.array(chosen)
        batch = rows.read(numbers)
        scores = [score_rows(model, batch, sampling, draws_of(numbers, n)) for n in range(paths)]
        counts = batch.corruptible.sum(1), batch.text.sum(1)
        return np.column_stack([*np.mean(scores, axis=0), *counts]).tolist()

    def seconds_alone(chosen: list[int]) -> list[float]:
        """Time the writing of one row at a time, which is what a user waits for."""
        batch = rows.read(np.array(chosen))
        blanked = np.where(batch.corruptible & ~batch.frame, FREE, batch.x0)
        return [model.complete(row[None], [0], sampling, seed=0)[0].seconds for row in blanked]

    name = ["few-step", corpus.fingerprint, sampling.protocol]
    times = context.map(seconds_alone, range(_TIMED_ROWS), batch=1, name=[*name, "seconds"])
    measured = context.map(measure, range(count), batch=context.rows_at_once, name=name)
    nlls, calls, loops, flops, filler_nlls, tokens, text_tokens = np.array(measured).T
    groups = document_groups(rows, np.arange(count))
    nll = mean_over_groups(nlls, tokens, groups)
    values = likelihood_figures(corpus, nll, bound=not is_exact) | {
        "network_calls": float(calls.mean()),
        "mean_loops": float(loops.sum() / max(calls.sum(), 1)),
        "flops": float(flops.mean()),
        "seconds": float(np.median(times)),
    }
    if corpus.row_layout.has_answers:
        values |= answer_figures(nlls - filler_nlls, text_tokens, groups)
    protocol = sampling.protocol | rows_protocol(context, corpus, rows=count, draws=paths)
    details = {"row_nlls": nlls.tolist(), "row_tokens": tokens.tolist(), "row_blocks": groups}
    return context.keep("few-step", protocol, values, details)


def cost_of_call(config: ModelConfig, loops: int) -> int:
    return Accountant(config.network).forward(loops)


def _steps(
    config: ModelConfig, noise: NoiseKind, calls: Iterable[int], flops_in_calls: Iterable[int]
) -> str:
    """List the most steps that stay within each number of calls, or within their FLOPs."""
    pattern = config.network.pattern
    if pattern.kind == "blocks":
        # Its calls are many, but each runs one block. The cache costs one more pass over the row.
        size = pattern.block_length
        steps = {math.ceil(min(n - 1, size) * config.length / size) for n in flops_in_calls}
    else:
        steps = {n - noise.closing_calls for n in (*calls, *flops_in_calls)}
    return " ".join(map(str, sorted({max(count, 1) for count in steps})))


def few_step_lines(
    config: ModelConfig,
    noise: NoiseKind,
    *,
    cheapest_call: int,
    judge: Path | None,
    is_baseline: bool,
) -> list[str]:
    """Return the `eval` lines of `compare`. `cheapest_call` is the cost that sets equal FLOPs."""
    if config.network.causal:
        exact = f"few-step --count {COMPARED_ROWS}"
        size = config.network.pattern.draft_length
        # One and two calls for each block.
        blocks = math.ceil(config.length / (size or 1))
        return (
            [exact, f"{exact} --sampler spread --steps {blocks} {2 * blocks}"] if size else [exact]
        )
    lines = []
    for sampler in (name for name in _SAMPLERS if name in noise.samplers):
        for loops in sorted({1, config.loops}):
            at_equal_flops = [n * cheapest_call // cost_of_call(config, loops) for n in STEPS]
            steps = _steps(config, noise, calls=STEPS, flops_in_calls=at_equal_flops)
            flags = f"--sampler {sampler} --loops {loops} --steps {steps}"
            lines.append(f"few-step --count {COMPARED_ROWS} {flags}")
        if judge is not None and config.layout in ("packed", "padded"):
            is_cooled = is_baseline and sampler == "ancestral"
            # Samples are drawn at the trained loop count, whose flags came last.
            lines.append(
                f"generation --count {COMPARED_SAMPLES} {flags} --judge {shlex.quote(str(judge))} "
                f"--temperatures {_BASELINE_TEMPERATURES if is_cooled else 1}"
            )
    return lines
