"""Held-out likelihood: exact for an autoregressive model, and a bound for diffusion."""

import math
from pathlib import Path

import numpy as np
import torch

from pretrain.batches import Rows
from pretrain.draws import Draws
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.statistics import mean
from pretrain.objectives.interface import Denoiser, to_device

ROWS = 4096
DRAWS = 8


def evaluate(context: Context) -> Result:
    return _on_corpus(context, context.data[0] if context.data else None)


def _on_corpus(context: Context, folder: Path | None) -> Result:
    model, corpus = context.model, context.corpus(folder)
    rows = Rows(corpus, "validation", 0)
    count, bound = min(len(rows), context.count or ROWS), model.config.noise != "none"
    draws, loops = (context.draws or DRAWS) if bound else 1, context.loops or [model.config.loops]

    @torch.no_grad()
    def measure(chosen: list[int]) -> list[list[float]]:
        """Each row's token count, then its NLL at each loop count."""
        numbers = np.array(chosen)
        batch, sums = rows.read(numbers), np.zeros((len(loops), len(numbers)))
        for draw in range(draws):
            # Stratified within a row, so that rows stay independent and their spread is the error.
            noise = Draws(context.seed, -1, numbers * draws + draw, draws)
            example = to_device(model.objective.likelihood_example(batch, noise), model.device)
            for index, count in enumerate(loops):
                sums[index] += (
                    example.loss(Denoiser(model.network, count), None).by_row.cpu().numpy()
                )
        return np.vstack([batch.corruptible.sum(1), sums / draws]).T.tolist()

    tokens, *sums = np.array(context.devices.map(measure, range(count), context.rows_at_once)).T
    by_loops = {}
    for count_of_loops, row_sums in zip(loops, sums, strict=True):
        nll, stderr = mean(row_sums, tokens)
        by_loops[str(count_of_loops)] = {"nll": nll, "stderr": stderr, "perplexity": math.exp(nll)}
    protocol = {
        "data_fingerprint": corpus.fingerprint,
        "rows": count,
        "draws": draws,
        "loops": list(loops),
    }
    return context.keep(
        "nll", protocol, {**by_loops[str(loops[-1])], "bound": bound, "by_loops": by_loops}
    )
