"""The collapse alarm: a model can reach a fine perplexity by repeating itself."""

import logging

import numpy as np

from pretrain.batches import Rows
from pretrain.draws import Draws
from pretrain.network.transformer import LoopedTransformer
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks
from pretrain.sampling.process import Canvas, Process
from pretrain.sampling.prompts import is_collapsed, token_entropy

logger = logging.getLogger(__name__)

SAMPLES = 16
STEPS = 16


def sample_entropies(
    plan: Plan, network: LoopedTransformer, ranks: Ranks, step: int
) -> dict[str, float]:
    """Regenerate some validation rows, and compare their entropy with the real rows'.

    By default this is for the methods that learn from a network's output, which can collapse.
    """
    recipe = plan.recipe
    objective = recipe.objective
    count = recipe.validation.samples
    if count is None:
        count = SAMPLES if objective.uses_target else 0
    if not count:
        return {}
    rows = Rows(plan.data, "validation", seed=0)
    noise = objective.noise_kind
    settings = noise.sampling(recipe.model.length, trained_loops=recipe.loop.max, steps=STEPS)
    own = np.arange(ranks.rank, count, ranks.world)
    sampled_sum = 0.0
    real_sum = 0.0
    for start in range(0, len(own), SAMPLES):
        numbers = own[start : start + SAMPLES]
        batch = objective.in_blocks(rows.read(numbers))
        canvas = Canvas(batch.x0, free=batch.corruptible & ~batch.frame, attended=batch.attended)
        draws = Draws(seed=0, step=0, rows=numbers, batch_size=count)
        process = Process(
            network, canvas, draws, settings, predicts_posterior=objective.predicts_posterior
        )
        noise.fill(process)
        for sampled, real, free in zip(process.x, batch.x0, canvas.free, strict=True):
            sampled_sum += token_entropy(sampled[free])
            real_sum += token_entropy(real[free])
    sampled_mean, real_mean = np.divide(ranks.sum([sampled_sum, real_sum]), count).tolist()
    logger.info("step %d: sample entropy %.2f (data %.2f)", step, sampled_mean, real_mean)
    if is_collapsed(sampled_mean, real_mean):
        logger.warning(
            "COLLAPSE at step %d: the samples' entropy is %.2f and the data's %.2f. The model is "
            "repeating itself, and its generative perplexity will look better than it is. For "
            "CDLM, use objective.anchor=cross_entropy with an objective.kappa above 0, as the "
            "recipe mcdlm does",
            step,
            sampled_mean,
            real_mean,
        )
    return {"sample_entropy": sampled_mean, "data_entropy": real_mean}
