"""How often a sample's token repeats an earlier one."""

import numpy as np

from pretrain.extend import Context, Result, mean, named


def repeats(context: Context, *, distance: int = 1) -> Result:
    count = context.sample_count(default=32)
    sampling = context.sampling(steps=16)
    empty_rows = np.tile(context.model.row_for(prompt="", infill=""), (count, 1))
    ids = np.array([sample.ids for sample in context.complete(empty_rows, sampling)])
    shares = (ids[:, distance:] == ids[:, :-distance]).mean(1)
    protocol = {"samples": count, "steps": sampling.steps, "sampler": sampling.sampler}
    return {"results": [context.keep("repeats", protocol, named("repeated", mean(shares)))]}
