"""Generation on a Markov chain, which is its own exact judge."""

import numpy as np

from pretrain.draws import Floats, Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import entropy_and_cost, grid, protocol_of
from pretrain.evaluation.statistics import exponential, mean, named
from pretrain.evaluation.toys import require_task
from pretrain.sampling.prompts import FREE

WALKS = 512
STEPS = (1, 2, 4, 8, 16, 32)


def true_nlls(transitions: Floats, walks: Ints) -> Floats:
    """Nats a token for each walk. A token that is no state costs as much as the rarest step."""
    size = len(transitions)
    valid = (walks >= 1) & (walks <= size)
    states = (walks - 1).clip(0, size - 1)
    chances = transitions[states[:, :-1], states[:, 1:]]
    chances = np.where(valid[:, :-1] & valid[:, 1:], chances, transitions.min())
    return (np.log(size) - np.log(chances).sum(1)) / walks.shape[1]


def evaluate(context: Context) -> Result:
    """`data_perplexity` is that of held-out walks, which a perfect model's samples would match."""
    transitions = np.array(require_task(context, "markov")["transitions"])
    rows, _ = context.held_out(WALKS)
    count = context.sample_count(WALKS)
    held_out_walks = rows.read(np.arange(len(rows))).x0
    real = exponential(mean(true_nlls(transitions, held_out_walks))).value
    results = []
    for sampling in grid(context, STEPS):
        samples = context.complete(np.full((count, context.corpus.length), FREE), sampling)
        nlls = true_nlls(transitions, np.array([sample.ids for sample in samples]))
        values = {
            **named("perplexity", exponential(mean(nlls))),
            "data_perplexity": real,
            **entropy_and_cost(context, samples),
        }
        results.append(context.keep("markov", protocol_of(context, sampling, count), values))
    return {"results": results}
