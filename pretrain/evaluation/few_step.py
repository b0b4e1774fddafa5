"""The NLL of held-out rows under the T-step sampler itself. `sampling/scoring.py` has the method.

It needs no judge, and a lower temperature cannot flatter it, so it is always taken at 1.
"""

from dataclasses import replace

import numpy as np

from pretrain.batches import Batch
from pretrain.draws import Draws, Floats, Ints
from pretrain.evaluation.blocks import blocks_of
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import grid
from pretrain.evaluation.lengths import length_nlls
from pretrain.evaluation.nll import answer_figures
from pretrain.evaluation.statistics import exponential, mean_over_blocks, named
from pretrain.model import Model
from pretrain.sampling.process import Canvas, Sampling
from pretrain.sampling.scoring import Scoring

ROWS = 1024
STEPS = (4, 16)


def evaluate(context: Context) -> Result:
    """The last step count's figures are also given at the top level."""
    at_one = replace(context.options, temperatures=[1.0], top_p=None, precision=None)
    settings = grid(replace(context, options=at_one), STEPS)
    results = [_measure(context, sampling) for sampling in settings]
    return results[-1] | {"results": results}


def score_rows(model: Model, batch: Batch, sampling: Sampling, draws: Draws) -> Floats:
    """[5, B]: each row's NLL, the calls, loops and FLOPs of drawing it, and its filler's NLL."""
    batch = model.objective.in_blocks(batch)
    free = batch.corruptible.copy()
    if model.config.network.causal:
        # As in `nll`, a row's first token is certain.
        free[:, 0] = False
    scoring = Scoring(
        model.network,
        Canvas(batch.x0, free, batch.attended),
        draws,
        sampling,
        predicts_posterior=model.objective.predicts_posterior,
    )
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

    name = ["few-step", corpus.fingerprint, sampling.protocol]
    measured = context.map(measure, range(count), batch=context.rows_at_once, name=name)
    nlls, calls, loops, flops, filler_nlls, tokens, text_tokens = np.array(measured).T
    blocks = blocks_of(rows, np.arange(count))
    nll = mean_over_blocks(nlls, tokens, blocks)
    values = {
        "data": ", ".join(folder.name for folder in corpus.folders),
        "bound": not is_exact,
        "nll": nll.value,
        "stderr": nll.stderr,
        **named("perplexity", exponential(nll)),
        "network_calls": float(calls.mean()),
        "mean_loops": float(loops.sum() / max(calls.sum(), 1)),
        "flops": float(flops.mean()),
    }
    if corpus.row_layout.has_answers:
        values |= answer_figures(nlls - filler_nlls, text_tokens, blocks)
    protocol = sampling.protocol | {
        **context.data_protocol(),
        "length": corpus.length,
        "score_frame": corpus.score_frame,
        "rows": count,
        "draws": paths,
    }
    if later := corpus.later_tokens_in_sight(model.config.network.pattern):
        protocol["later_tokens_in_sight"] = later
    details = {"row_nlls": nlls.tolist(), "row_tokens": tokens.tolist(), "row_blocks": blocks}
    return context.keep("few-step", protocol, values, details)
