"""The collapse alarm: a model can reach a fine perplexity by repeating itself."""

import logging

import numpy as np

from pretrain.batches import Rows
from pretrain.draws import Draws
from pretrain.network.transformer import LoopedTransformer
from pretrain.recipe.plan import Plan
from pretrain.sampling.choice import fill, settings_for
from pretrain.sampling.process import Canvas, Process
from pretrain.sampling.prompts import is_collapsed, token_entropy
from pretrain.training.ranks import Ranks

logger = logging.getLogger(__name__)

SAMPLES = 16
STEPS = 16


def sample_entropies(
    plan: Plan, network: LoopedTransformer, ranks: Ranks, step: int
) -> dict[str, float]:
    """Regenerate some validation rows, and compare their entropy with the real rows'.

    By default this is for the methods that learn from a network's output, which can collapse.
    """
    recipe, objective = plan.recipe, plan.recipe.objective
    count = (
        SAMPLES * objective.uses_target
        if recipe.validation.samples is None
        else recipe.validation.samples
    )
    if not count:
        return {}
    assert plan.corpus is not None
    rows, sums = Rows(plan.corpus, "validation", 0), np.zeros(2)
    settings = settings_for(objective.noise, recipe.model.length, recipe.loop.max, steps=STEPS)
    mine = np.arange(ranks.rank, count, ranks.world)
    for numbers in (mine[start : start + SAMPLES] for start in range(0, len(mine), SAMPLES)):
        batch = rows.read(numbers)
        canvas = Canvas(batch.x0, batch.corruptible & ~batch.frame, batch.attended)
        process = Process(network, canvas, Draws(0, 0, numbers, count), settings)
        fill(process, objective.noise, predicts_posterior=objective.predicts_posterior)
        for sampled, real, free in zip(process.x, batch.x0, canvas.free, strict=True):
            sums += token_entropy(sampled[free]), token_entropy(real[free])
    sampled_mean, real_mean = (total / count for total in ranks.sum(sums.tolist()))
    logger.info("step %d: sample entropy %.2f (data %.2f)", step, sampled_mean, real_mean)
    if is_collapsed(sampled_mean, real_mean):
        logger.warning(
            "COLLAPSE at step %d: the samples' entropy is %.2f and the data's %.2f. The model is "
            "repeating itself, and its generative perplexity will look better than it is. For "
            "CDLM, try mcdlm-warm, a larger objective.warm or a larger objective.kappa",
            *(step, sampled_mean, real_mean),
        )
    return {"sample_entropy": sampled_mean, "data_entropy": real_mean}
