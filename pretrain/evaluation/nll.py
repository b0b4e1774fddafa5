"""Held-out likelihood: exact for an autoregressive model, and a bound for diffusion."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from data_pipeline.errors import UserError
from data_pipeline.presets import ZERO_SHOT
from pretrain.batches import Batch, Corpus
from pretrain.draws import EVALUATION_STEP, Draws, Floats, Ints
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.statistics import exponential, mean, named
from pretrain.evaluation.suite import fetch_corpora, over_corpora
from pretrain.network.blocks import AdaptiveStop
from pretrain.objectives.interface import Denoiser, Objective, to_device

ROWS = 4096
DRAWS = 8


@torch.no_grad()
def row_nlls(
    objective: Objective, denoiser: Denoiser, batch: Batch, numbers: Ints, *, draws: int, seed: int
) -> tuple[Floats, Floats]:
    """Each row's NLL and loop count, averaged over draws that depend on its number alone.

    The draws are stratified within a row. So rows stay independent, and their spread is the error.
    """
    device = denoiser.network.embedding.weight.device
    batch = batch.with_mask_id(denoiser.network.config.mask_id)
    nlls = np.zeros(len(numbers))
    loops = np.zeros(len(numbers))
    for draw in range(draws):
        noise = Draws(seed, step=EVALUATION_STEP, rows=numbers * draws + draw, batch_size=draws)
        example = to_device(objective.likelihood_example(batch, noise), device)
        nlls += example.loss(denoiser, target=None).by_row.cpu().numpy()
        loops += denoiser.loops if denoiser.stop is None else denoiser.stop.loops.cpu().numpy()
    return nlls / draws, loops / draws


def evaluate(context: Context) -> Result:
    """The last loop count's figures are also given at the top level."""
    context.check_loops()
    results = [_measure(context, loops=loops, adaptive=None) for loops in context.loops]
    adaptive = context.options.adaptive
    if adaptive is not None:
        results.append(_measure(context, loops=max(context.loops), adaptive=adaptive))
    return results[-1] | {"results": results}


def _measure(context: Context, *, loops: int, adaptive: float | None) -> Result:
    model = context.model
    options = context.options
    corpus = context.corpus
    rows, count = context.held_out(ROWS)
    bound = model.noise.likelihood_is_bound
    draws = (options.draws or DRAWS) if bound else 1
    stop = None if adaptive is None else AdaptiveStop(adaptive)
    denoiser = Denoiser(model.network, loops, stop)

    def measure(chosen: list[int]) -> list[list[float]]:
        numbers = np.array(chosen)
        batch = rows.read(numbers)
        nlls, used = row_nlls(
            model.objective, denoiser, batch, numbers, draws=draws, seed=options.seed
        )
        tokens = batch.corruptible.sum(1)
        content = (batch.corruptible & ~batch.frame).sum(1)
        return np.stack([nlls, used, tokens, content], axis=1).tolist()

    name = ["nll", corpus.fingerprint, loops, adaptive]
    measured = context.map(measure, range(count), batch=context.rows_at_once, name=name)
    nlls, used, tokens, content = np.array(measured).T
    if not tokens.any():
        raise UserError(
            f"every prompt in {corpus.folders[0]} fills the model's row of {corpus.length} "
            "tokens, so no answer is left to score"
        )
    nll = mean(nlls, tokens)
    values = {
        "data": ", ".join(folder.name for folder in corpus.folders),
        "bound": bound,
        "given_length": True if model.config.row_lengths else None,
        "nll": nll.value,
        "stderr": nll.stderr,
        **named("perplexity", exponential(nll)),
        "mean_loops": float(used.mean()),
    }
    if bytes_per_token := _bytes_per_token(corpus):
        values |= named("bits_per_byte", mean(nlls / math.log(2), content * bytes_per_token))
    protocol = {
        "data_fingerprint": corpus.fingerprint,
        "eos_between_documents": corpus.manifests[0].settings.get("append_eos"),
        "length": corpus.length,
        "score_frame": corpus.score_frame,
        "rows": count,
        "draws": draws,
        "loops": loops,
        "adaptive": adaptive,
    }
    details = {"row_nlls": nlls.tolist(), "row_tokens": tokens.tolist()}
    return context.keep("nll", protocol, values, details)


def _bytes_per_token(corpus: Corpus) -> float | None:
    """Over the whole split. Filler and grids have no bytes, and a mixture has no single rate."""
    if corpus.layout not in ("packed", "padded") or len(corpus.folders) > 1:
        return None
    split = corpus.manifests[0].splits["validation"]
    return split.text_bytes / split.tokens


def evaluate_zero_shot(context: Context) -> Result:
    return over_corpora(context, context.options.corpora or ZERO_SHOT, evaluate)


def prefetch_zero_shot(options: Options, tokenizer: str | Path) -> Iterator[str]:
    return fetch_corpora(options, tokenizer, options.corpora or ZERO_SHOT)
