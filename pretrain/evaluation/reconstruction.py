"""Corrupt a part of each held-out row, restore it, and score the result."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from data_pipeline.errors import UserError
from pretrain.data.layouts import FREE
from pretrain.draws import EVALUATION_STEP, Draws
from pretrain.evaluation.context import Context, Options, Result
from pretrain.evaluation.generation import (
    grid,
    judged_text,
    prefetch_judge,
    protocol_of,
    quality_and_cost,
    texts_at_once,
)
from pretrain.evaluation.held_out import document_groups
from pretrain.evaluation.statistics import Mean, mean, mean_over_groups, named
from pretrain.evaluation.suite import fetch_corpora, over_corpora

ROWS = 32
STEPS = (8, 64)
CLUSTERINGS = 5


def bleu2(candidate: Sequence[int], reference: Sequence[int]) -> float:
    """Return 100 sqrt(p1 p2), of clipped precisions. Equal lengths need no brevity penalty."""
    words = Counter(candidate) & Counter(reference)
    pairs = Counter(pairwise(candidate)) & Counter(pairwise(reference))
    p1 = words.total() / len(candidate)
    p2 = pairs.total() / (len(candidate) - 1)
    return 100 * math.sqrt(p1 * p2)


def _import_mauve() -> Any:
    try:
        import mauve
    except ImportError:
        raise UserError(
            "reconstruction needs mauve-text; in the project's folder, run: pip install '.[mauve]'"
        ) from None
    return mauve


def _mauve(context: Context, real: Sequence[Sequence[int]], made: Sequence[Sequence[int]]) -> Mean:
    """The error is that between clusterings, and says nothing of the choice of rows."""

    def features(rows: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        texts = [judged_text(context, ids) for ids in rows]
        work = partial(context.judge.features, length=context.model.config.length)
        found = context.map(work, texts, batch=texts_at_once(context), name=["features"])
        return np.array(found, np.float32)

    p = features(real)
    q = features(made)
    compute = _import_mauve().compute_mauve
    return mean(
        [compute(p, q, mauve_scaling_factor=5, seed=seed).mauve for seed in range(CLUSTERINGS)]
    )


def prefetch(options: Options, tokenizer: str | Path) -> Iterator[str]:
    _import_mauve()
    yield from prefetch_judge(options, tokenizer)
    yield from fetch_corpora(options, tokenizer, options.corpora)


def evaluate(context: Context, *, corrupted: float = 0.5) -> Result:
    if not 0 < corrupted <= 1:
        raise UserError(f"corrupted is a share above 0 and at most 1, not {corrupted}")
    reconstruct = partial(_reconstruct, corrupted=corrupted)
    if context.options.corpora:
        return over_corpora(context, context.options.corpora, reconstruct)
    return reconstruct(context)


def _reconstruct(context: Context, *, corrupted: float) -> Result:
    if context.model.config.network.pattern.kind != "full" or context.corpus.layout != "packed":
        raise UserError("reconstruction needs a diffusion model without blocks, and packed text")
    rows, count = context.held_out(ROWS)
    settings = grid(context, STEPS, start=corrupted)
    if count < 2:
        raise UserError("reconstruction needs at least two rows; raise --count, or add data")
    _import_mauve()
    context.open_data_and_judge()
    numbers = np.arange(count)
    batch = rows.read(numbers)
    draws = Draws(context.options.seed, step=EVALUATION_STEP, rows=numbers, batch_size=count)
    u = draws.per_position("corruption", batch.length)
    damaged = np.where(~batch.frame & (u < corrupted), FREE, batch.x0)
    real = batch.x0.tolist()
    groups = document_groups(rows, numbers)
    results = []
    for sampling in settings:
        samples = context.complete(damaged, sampling)
        made = [sample.ids for sample in samples]
        scores = list(map(bleu2, made, real))
        values = {
            "data": ", ".join(folder.name for folder in context.corpus.folders),
            **quality_and_cost(context, samples),
            **named("bleu2", mean_over_groups(scores, np.ones(count), groups)),
            **named("mauve", _mauve(context, real, made)),
        }
        protocol = protocol_of(context, sampling, count) | {"judge": context.judge.name}
        results.append(context.keep("reconstruction", protocol, values))
    return {"results": results}
