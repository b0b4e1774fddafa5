"""Chains of variables: exact answers, by the number of operations that each needs."""

import numpy as np

from data_pipeline.toys.chains import value_tokens
from pretrain.evaluation.context import Context, Result
from pretrain.evaluation.generation import protocol_of
from pretrain.evaluation.statistics import mean, named
from pretrain.evaluation.toys import require_task
from pretrain.sampling.prompts import FREE

PROGRAMS = 1000


def evaluate(context: Context) -> Result:
    """By default all values come from one network call, so only the network's depth can chain."""
    require_task(context, "chains")
    rows, count = context.held_out(PROGRAMS)
    batch = rows.read(np.arange(count))
    programs = np.where(batch.corruptible, FREE, batch.x0)
    truth = value_tokens(batch.x0)
    results = []
    for steps in context.options.steps or [1]:
        for loops in context.options.loops or range(1, context.model.config.loops + 1):
            sampling = context.sampling(steps=steps, loops=loops, temperature=0.0)
            samples = context.complete(programs, sampling)
            right = value_tokens(np.array([sample.ids for sample in samples])) == truth
            values = named("accuracy", mean(right.mean(1)))
            for length, column in enumerate(right.T, 1):
                values |= named(f"length_{length}", mean(column))
            values["flops"] = float(np.mean([sample.flops for sample in samples]))
            results.append(context.keep("chains", protocol_of(context, sampling, count), values))
    return {"results": results}
