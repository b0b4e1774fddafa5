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
MOONS_STEPS = (1, 2, 3, 5, 10, 30)


def require_task(context: Context, task: str) -> dict[str, Any]:
    """The settings that the task's data was made with."""
    if (settings := context.corpus.manifests[0].settings).get("task") != task:
        raise UserError(f"{task} needs a model and data made with `data-pipeline {task}`")
    return settings


def evaluate_sudoku(context: Context) -> Result:
    require_task(context, "sudoku")
    (rows, count), config, results = context.held_out(PUZZLES), context.model.config, []
    batch = rows.read(np.arange(count))
    puzzles = np.where(batch.corruptible, 0, batch.x0).tolist()
    sampler = "left-to-right" if config.noise == "masked" else "greedy"
    for loops in context.options.loops or range(1, config.loops + 1):
        sampling = context.sampling(sampler=sampler, loops=loops)
        samples = context.complete(np.where(batch.corruptible, FREE, batch.x0), sampling)
        answers = [sample.ids for sample in samples]
        values = {
            **named("solved", mean(list(map(solves, puzzles, answers)))),
            **named("wrong_cells", mean((np.array(answers) != batch.x0).sum(1))),
            "flops": float(np.mean([sample.flops for sample in samples])),
        }
        example = {"puzzle": puzzles[0], "solution": batch.x0[0].tolist(), "answer": answers[0]}
        results.append(
            context.keep("sudoku", protocol_of(context, sampling, count), values, example)
        )
    return {"results": results}


def evaluate_moons(context: Context) -> Result:
    """`off_support` is the share of samples that land in a bin which no training point is in."""
    require_task(context, "moons")
    train, count, results = Rows(context.corpus, "train", 0), context.sample_count(POINTS), []
    support = set(map(tuple, train.read(np.arange(min(len(train), 10**5))).x0.tolist()))
    for sampling in grid(context, MOONS_STEPS):
        points = [sample.ids for sample in context.complete(np.full((count, 2), FREE), sampling)]
        values = named("off_support", mean([tuple(point) not in support for point in points]))
        results.append(
            context.keep("moons", protocol_of(context, sampling, count), values, {"points": points})
        )
    return {"results": results}
