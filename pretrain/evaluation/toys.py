"""Sudoku by loop count, and two moons by step count."""

from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.toys.sudoku_solver import solves
from pretrain.batches import Rows
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import grid, protocol_of
from pretrain.evaluation.statistics import mean, named
from pretrain.sampling.prompts import FREE

PUZZLES = 1000
POINTS = 4000
SUPPORT_POINTS = 10**5
MOONS_STEPS = (1, 2, 3, 5, 10, 30)


def require_task(context: Context, task: str) -> dict[str, Any]:
    """The settings that the task's data was made with."""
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
    for loops in context.options.loops or range(1, model.config.loops + 1):
        sampling = context.sampling(sampler=model.noise.answering_sampler, loops=loops)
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
