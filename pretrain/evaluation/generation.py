"""Generative perplexity over steps, loops and temperatures, always beside entropy and cost."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from data_pipeline.errors import UserError
from pretrain.evaluation.context import Context, Options, Result, data_entropy
from pretrain.evaluation.judge import load_judge
from pretrain.evaluation.statistics import exponential, mean, named
from pretrain.model import Sample
from pretrain.sampling.process import Sampling
from pretrain.sampling.prompts import is_collapsed, token_entropy

logger = logging.getLogger(__name__)

SAMPLES = 32
STEPS = (16, 64)
KEPT_TEXTS = 4
JUDGED_TOKENS_AT_ONCE = 4096


def grid(
    context: Context,
    default_steps: Sequence[int],
    *,
    default_loops: Sequence[int] = (),
    **usual: Any,
) -> list[Sampling]:
    """List every distinct combination of the user's flags, over the task's `usual` settings.

    A sampler that sets its own pace has no number of steps.
    """
    options = context.options
    step_counts = options.steps or default_steps
    loop_counts = options.loops or default_loops or context.loops
    temperatures: Sequence[float | None] = options.temperatures or [usual.get("temperature")]
    found = []
    for steps, loops, temperature in itertools.product(step_counts, loop_counts, temperatures):
        sampling = context.sampling(**usual | {"loops": loops, "temperature": temperature})
        if context.model.noise.sampler(sampling.sampler).takes_steps:
            sampling = replace(sampling, steps=steps)
        if sampling not in found:
            found.append(sampling)
    return found


def judged_text(context: Context, ids: Sequence[int]) -> str:
    """Decode a sample with its special tokens, as the published protocol has it."""
    return context.model.vocabulary.decode(_written(context, ids))


def _written(context: Context, ids: Sequence[int]) -> Sequence[int]:
    config = context.model.config
    eos = config.tokenizer.eos_id
    if config.layout == "padded" and eos in ids[1:]:
        return ids[: ids.index(eos, 1) + 1]
    return ids


def texts_at_once(context: Context) -> int:
    """The judge takes fewer rows at once than the model, because it holds all its logits."""
    return context.options.batch or max(1, JUDGED_TOKENS_AT_ONCE // context.model.config.length)


def quality_and_cost(context: Context, samples: Sequence[Sample]) -> Result:
    texts = [judged_text(context, sample.ids) for sample in samples]
    score = partial(context.judge.scores, length=context.model.config.length)
    scores = context.map(score, texts, batch=texts_at_once(context), name=["judge"])
    nlls, counts = np.array(scores).T
    if not counts.any():
        raise UserError("the samples are empty, so the judge has nothing to score")
    perplexity = exponential(mean(nlls, counts))
    return named("perplexity", perplexity) | entropy_and_cost(context, samples)


def entropy_and_cost(context: Context, samples: Sequence[Sample]) -> Result:
    real = data_entropy(context.corpus)
    entropies = [token_entropy(np.array(_written(context, sample.ids))) for sample in samples]
    costs = ("network_calls", "mean_loops", "layer_executions", "flops", "seconds")
    return {
        **named("entropy", mean(entropies)),
        "data_entropy": real,
        "collapsed": is_collapsed(float(np.mean(entropies)), real),
        "collapsed_samples": sum(is_collapsed(entropy, real) for entropy in entropies),
        **{key: float(np.mean([getattr(sample, key) for sample in samples])) for key in costs},
    }


def protocol_of(context: Context, sampling: Sampling, count: int) -> Result:
    return sampling.protocol | {
        "samples": count,
        "length": context.model.config.length,
        **context.data_protocol(),
    }


def prefetch_judge(options: Options, tokenizer: str | Path) -> Iterator[str]:
    load_judge(options.judge, torch.device("cpu"))
    yield f"the judge {options.judge} loads"


def evaluate(context: Context) -> Result:
    model = context.model
    if model.config.layout not in ("packed", "padded"):
        raise UserError(
            "generation is for models of free text; this one has a task of its own, such as sudoku"
        )
    count = context.sample_count(SAMPLES)
    settings = grid(context, STEPS)
    context.open_data_and_judge()
    empty_row = model.config.row_layout.open_row(given=[]).ids
    rows = np.tile(empty_row, (count, 1))
    results = []
    for sampling in settings:
        samples = context.complete(rows, sampling)
        values = quality_and_cost(context, samples)
        if values["collapsed"]:
            logger.warning(
                "collapsed samples at %d steps: their entropy is %.2f and the data's %.2f, so the "
                "perplexity flatters them",
                sampling.steps,
                values["entropy"],
                values["data_entropy"],
            )
        protocol = protocol_of(context, sampling, count) | {"judge": context.judge.name}
        texts = [sample.text for sample in samples[:KEPT_TEXTS]]
        results.append(context.keep("generation", protocol, values, {"texts": texts}))
    return {"results": results}
