"""Held-out likelihood: exact for an autoregressive model, and a bound for diffusion."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from data_pipeline.presets import ZERO_SHOT
from pretrain.data.batches import Batch, Corpus
from pretrain.draws import EVALUATION_STEP, Bools, Draws, Floats, Ints
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.held_out import document_groups, length_nlls
from pretrain.evaluation.statistics import Mean, exponential, mean_over_groups, named
from pretrain.evaluation.suite import fetch_corpora, over_corpora
from pretrain.network.inputs import to_device
from pretrain.network.loop import AdaptiveStop
from pretrain.objectives.interface import Denoiser, Objective

ROWS = 4096
DRAWS = 8
# The tokens of a phrase whose repetition counts.
PHRASE = 3


@torch.no_grad()
def score_rows(
    objective: Objective,
    denoisers: Sequence[Denoiser],
    batch: Batch,
    noise: Draws,
    repeats: Bools | None = None,
) -> list[tuple[Floats, Floats, Floats]]:
    """Score one draw with each denoiser: the rows' NLLs [B], and those of filler and repeats."""
    example = to_device(objective.likelihood_example(batch, noise), denoisers[0].device)

    def on(tokens: Bools | None, by_position: Sequence[Tensor]) -> Floats:
        if tokens is None:
            return np.zeros(len(batch.x0))
        if objective.pattern.is_causal:
            # A token's loss lies at the position before it.
            tokens = np.roll(tokens, -1, axis=1)
        return (by_position[0].double().cpu().numpy() * tokens).sum(1)

    scores = []
    for denoiser in denoisers:
        watched: list[Tensor] = []
        loss = example.loss(replace(denoiser, watch=watched.append), target=None)
        nlls = loss.by_row.double().cpu().numpy()
        # A plug-in's own likelihood may have no loss for each position.
        scores.append((nlls, on(batch.filler, watched), on(repeats if watched else None, watched)))
    return scores


def repeated_tokens(batch: Batch) -> Bools:
    """Mark the tokens of the text that end a phrase which their row has had before."""
    repeats = np.zeros_like(batch.text)
    for row, ids in enumerate(batch.x0.tolist()):
        seen = set()
        for end in range(PHRASE, len(ids) + 1):
            phrase = tuple(ids[end - PHRASE : end])
            repeats[row, end - 1] = phrase in seen
            seen.add(phrase)
    return repeats & batch.text


def row_nlls(
    objective: Objective,
    denoiser: Denoiser,
    batch: Batch,
    numbers: Ints,
    *,
    draws: int,
    seed: int,
    repeats: Bools | None = None,
) -> Floats:
    """Average the three parts of `score_rows` and the loop counts [4, B] over the draws.

    The draws are stratified within a row, and depend on its number alone.
    """
    batch = batch.with_mask_id(denoiser.network.config.mask_id)
    sums = np.zeros((4, len(numbers)))
    for draw in range(draws):
        noise = Draws(seed, step=EVALUATION_STEP, rows=numbers * draws + draw, batch_size=draws)
        (scores,) = score_rows(objective, [denoiser], batch, noise, repeats)
        sums[:3] += scores
        sums[3] += denoiser.loops if denoiser.stop is None else denoiser.stop.loops.cpu().numpy()
    return sums / draws


def evaluate(context: Context) -> Result:
    """A mixture comes after its folders. The last result is also given at the top level."""
    context.check_loops()
    whole = context.corpus
    depths: list[tuple[int, float | None]] = [(loops, None) for loops in context.loops]
    if context.options.adaptive is not None:
        depths.append((max(context.loops), context.options.adaptive))
    results = [
        _measure(context, corpus, loops=loops, adaptive=adaptive)
        for corpus in [*(whole.parts() if len(whole.folders) > 1 else []), whole]
        for loops, adaptive in depths
    ]
    return results[-1] | {"results": results}


def _measure(context: Context, corpus: Corpus, *, loops: int, adaptive: float | None) -> Result:
    model = context.model
    options = context.options
    rows, count = context.held_out(ROWS, corpus)
    bound = model.noise.likelihood_is_bound
    draws = (options.draws or DRAWS) if bound else 1
    stop = None if adaptive is None else AdaptiveStop(adaptive)
    denoiser = Denoiser(model.network, loops, stop)

    def measure(chosen: list[int]) -> list[list[float]]:
        numbers = np.array(chosen)
        batch = rows.read(numbers)
        repeats = repeated_tokens(batch)
        scores = row_nlls(
            model.objective,
            denoiser,
            batch,
            numbers,
            draws=draws,
            seed=options.seed,
            repeats=repeats,
        )
        lengths = length_nlls(batch, model.config.row_lengths)
        counts = batch.corruptible.sum(1), batch.text.sum(1), repeats.sum(1)
        return np.stack([*scores, lengths, *counts], axis=1).tolist()

    name = ["nll and its parts", corpus.fingerprint, loops, adaptive]
    measured = context.map(measure, range(count), batch=context.rows_at_once, name=name)
    model_nlls, filler_nlls, repeat_nlls, used, lengths, *counts = np.array(measured).T
    tokens, text_tokens, repeats = counts
    nlls = model_nlls + lengths
    groups = document_groups(rows, np.arange(count))
    rate = partial(mean_over_groups, groups=groups)
    values = likelihood_figures(corpus, rate(nlls, tokens), bound=bound)
    if corpus.row_layout.has_answers:
        values |= answer_figures(nlls - filler_nlls, text_tokens, groups)
        if (tokens > text_tokens).any():
            values |= named("filler_nll", rate(filler_nlls, tokens - text_tokens))
    elif repeat_nlls.any():
        values |= named("repeat_nll", rate(repeat_nlls, repeats))
        values |= named("non_repeat_nll", rate(model_nlls - repeat_nlls, tokens - repeats))
        values["repeat_share"] = float(repeats.sum() / tokens.sum())
    if model.config.row_lengths:
        given_length = rate(model_nlls, tokens)
        values |= named("nll_given_length", given_length)
        values |= named("perplexity_given_length", exponential(given_length))
    values["mean_loops"] = float(used.mean())
    if bytes_per_token := _bytes_per_token(corpus):
        values |= named("bits_per_byte", rate(nlls / math.log(2), text_tokens * bytes_per_token))
    if corpus.trained_on_documents:
        values["trained_on_documents"] = corpus.trained_on_documents
    protocol = rows_protocol(context, corpus, rows=count, draws=draws) | {
        "eos_between_documents": corpus.manifests[0].settings.get("append_eos"),
        "loops": loops,
        "adaptive": adaptive,
    }
    if "later_tokens_in_sight" in protocol:
        values["bound"] = False
    details = {"row_nlls": nlls.tolist(), "row_tokens": tokens.tolist(), "row_blocks": groups}
    return context.keep("nll", protocol, values, details)


def likelihood_figures(corpus: Corpus, nll: Mean, *, bound: bool) -> Result:
    data = ", ".join(folder.name for folder in corpus.folders)
    figures = {"data": data, "bound": bound, "nll": nll.value, "stderr": nll.stderr}
    return figures | named("perplexity", exponential(nll))


def rows_protocol(context: Context, corpus: Corpus, *, rows: int, draws: int) -> Result:
    protocol = context.data_protocol(corpus) | {"rows": rows, "draws": draws}
    if later := corpus.later_tokens_in_sight(context.model.config.network.pattern):
        protocol["later_tokens_in_sight"] = later
    return protocol | {"length": corpus.length, "score_frame": corpus.score_frame}


def answer_figures(answer_nlls: Floats, answer_tokens: Floats, groups: Ints) -> Result:
    """The perplexity leaves filler out. That is easy, and a longer row has more of it."""
    answer_nll = mean_over_groups(answer_nlls, answer_tokens, groups)
    return named("perplexity", exponential(answer_nll)) | named("answer_nll", answer_nll)


def _bytes_per_token(corpus: Corpus) -> float | None:
    """Return the split's rate. Filler and grids have no bytes, and a mixture has no one rate."""
    if corpus.layout not in ("packed", "padded") or len(corpus.folders) > 1:
        return None
    if corpus.loses_held_out_text:
        return None
    split = corpus.manifests[0].splits["validation"]
    return split.text_bytes / split.tokens


def evaluate_zero_shot(context: Context) -> Result:
    return over_corpora(context, context.options.corpora or ZERO_SHOT, evaluate)


def prefetch_zero_shot(options: Options, tokenizer: str | Path) -> Iterator[str]:
    return fetch_corpora(options, tokenizer, options.corpora or ZERO_SHOT)
