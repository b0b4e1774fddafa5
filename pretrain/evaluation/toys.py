"""The toy tasks, each its own exact judge: Sudoku, two moons, chains, and a Markov chain."""

from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.toys.chains import value_tokens
from data_pipeline.toys.sudoku import solves
from pretrain.data.batches import Rows
from pretrain.data.layouts import FREE
from pretrain.draws import Floats, Ints
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import entropy_and_cost, grid, protocol_of
from pretrain.evaluation.statistics import exponential, mean, named

PUZZLES = 1000
POINTS = 4000
SUPPORT_POINTS = 10**5
MOONS_STEPS = (1, 2, 3, 5, 10, 30)
PROGRAMS = 1000
WALKS = 512
MARKOV_STEPS = (1, 2, 4, 8, 16, 32)


def require_task(context: Context, task: str) -> dict[str, Any]:
    """Return the settings that the task's data was made with."""
    settings = context.corpus.manifests[0].settings
    if settings.get("task") != task:
        raise UserError(f"{task} needs a model and data made with `data-pipeline {task}`")
    return settings


def evaluate_sudoku(context: Context) -> Result:
    require_task(context, "sudoku")
    rows, count = context.held_out(PUZZLES)
    model = context.model
    batch = rows.read(np.arange(count))
    puzzles = np.where(batch.corruptible, 0, batch.x0).tolist()
    results = []
    sampler = model.noise.sampler_for_answers(context.options.sampler, context.options.steps)
    every_count = range(1, model.config.loops + 1)
    for sampling in grid(
        context, [model.config.length], default_loops=every_count, sampler=sampler
    ):
        samples = context.complete(np.where(batch.corruptible, FREE, batch.x0), sampling)
        answers = [sample.ids for sample in samples]
        values = {
            **named("solved", mean(list(map(solves, puzzles, answers)))),
            **named("wrong_cells", mean((np.array(answers) != batch.x0).sum(1))),
            "flops": float(np.mean([sample.flops for sample in samples])),
        }
        example = {"puzzle": puzzles[0], "solution": batch.x0[0].tolist(), "answer": answers[0]}
        protocol = protocol_of(context, sampling, count)
        results.append(context.keep("sudoku", protocol, values, details=example))
    return {"results": results}


def evaluate_moons(context: Context) -> Result:
    """`off_support` is the share of samples that land in a bin which no training point is in."""
    require_task(context, "moons")
    train = Rows(context.corpus, "train", seed=0)
    count = context.sample_count(POINTS)
    training_points = train.read(np.arange(min(len(train), SUPPORT_POINTS))).x0
    support = set(map(tuple, training_points.tolist()))
    results = []
    for sampling in grid(context, MOONS_STEPS):
        points = [sample.ids for sample in context.complete(np.full((count, 2), FREE), sampling)]
        values = named("off_support", mean([tuple(point) not in support for point in points]))
        protocol = protocol_of(context, sampling, count)
        results.append(context.keep("moons", protocol, values, details={"points": points}))
    return {"results": results}


def evaluate_chains(context: Context) -> Result:
    """By default all values come from one network call, so only the network's depth can chain."""
    require_task(context, "chains")
    rows, count = context.held_out(PROGRAMS)
    batch = rows.read(np.arange(count))
    programs = np.where(batch.corruptible, FREE, batch.x0)
    truth = value_tokens(batch.x0)
    results = []
    every_count = range(1, context.model.config.loops + 1)
    for sampling in grid(context, [1], default_loops=every_count, temperature=0.0):
        samples = context.complete(programs, sampling)
        right = value_tokens(np.array([sample.ids for sample in samples])) == truth
        values = named("accuracy", mean(right.mean(1)))
        for length, column in enumerate(right.T, 1):
            values |= named(f"length_{length}", mean(column))
        values["flops"] = float(np.mean([sample.flops for sample in samples]))
        results.append(context.keep("chains", protocol_of(context, sampling, count), values))
    return {"results": results}


def true_nlls(transitions: Floats, walks: Ints) -> Floats:
    """Return each walk's nats a token. A token that is no state costs as the rarest step does."""
    size = len(transitions)
    valid = (walks >= 1) & (walks <= size)
    states = (walks - 1).clip(0, size - 1)
    chances = transitions[states[:, :-1], states[:, 1:]]
    chances = np.where(valid[:, :-1] & valid[:, 1:], chances, transitions.min())
    return (np.log(size) - np.log(chances).sum(1)) / walks.shape[1]


def evaluate_markov(context: Context) -> Result:
    """`data_perplexity` is that of held-out walks, which a perfect model's samples would match."""
    transitions = np.array(require_task(context, "markov")["transitions"])
    rows, _ = context.held_out(WALKS)
    count = context.sample_count(WALKS)
    held_out_walks = rows.read(np.arange(len(rows))).x0
    real = exponential(mean(true_nlls(transitions, held_out_walks))).value
    results = []
    for sampling in grid(context, MARKOV_STEPS):
        samples = context.complete(np.full((count, context.corpus.length), FREE), sampling)
        nlls = true_nlls(transitions, np.array([sample.ids for sample in samples]))
        values = {
            **named("perplexity", exponential(mean(nlls))),
            "data_perplexity": real,
            **entropy_and_cost(context, samples),
        }
        results.append(context.keep("markov", protocol_of(context, sampling, count), values))
    return {"results": results}
