"""What `compare` evaluates, so that its report has a verdict on few steps."""

import math
import shlex
from collections.abc import Iterable
from pathlib import Path

from pretrain.evaluation.few_step import STEPS
from pretrain.flops import Accountant
from pretrain.formats.model_folder import ModelConfig
from pretrain.noise.kinds import noise_kind

ROWS = 256
SAMPLES = 64
_SAMPLERS = ("ancestral", "spread")
# The other methods' entropies should lie among the baseline's.
_BASELINE_TEMPERATURES = "0.8 0.9 1 1.1"


def cost_of_call(config: ModelConfig, loops: int) -> int:
    return Accountant(config.network).forward(loops)


def _steps(config: ModelConfig, calls: Iterable[int], flops_in_calls: Iterable[int]) -> str:
    """The most steps that stay within each number of calls, or within the FLOPs of so many."""
    pattern = config.network.pattern
    if pattern.kind == "blocks":
        # Its calls are many, but each runs one block. The cache costs one more pass over the row.
        size = pattern.block_length
        steps = {math.ceil(min(n - 1, size) * config.length / size) for n in flops_in_calls}
    else:
        # Under uniform noise, one more call follows the last step.
        last_calls = 0 if noise_kind(config.noise).has_masks else 1
        steps = {n - last_calls for n in (*calls, *flops_in_calls)}
    return " ".join(map(str, sorted({max(count, 1) for count in steps})))


def few_step_lines(
    config: ModelConfig, *, cheapest_call: int, judge: Path | None, is_baseline: bool
) -> list[str]:
    """Arguments of `pretrain eval RUN`. `cheapest_call` is the cost that sets equal FLOPs."""
    if config.network.causal:
        return [f"few-step --count {ROWS}"]
    lines = []
    for sampler in (name for name in _SAMPLERS if name in noise_kind(config.noise).samplers):
        for loops in sorted({1, config.loops}):
            at_equal_flops = [n * cheapest_call // cost_of_call(config, loops) for n in STEPS]
            steps = _steps(config, calls=STEPS, flops_in_calls=at_equal_flops)
            flags = f"--sampler {sampler} --loops {loops} --steps {steps}"
            lines.append(f"few-step --count {ROWS} {flags}")
        if judge is not None and config.layout in ("packed", "padded"):
            is_cooled = is_baseline and sampler == "ancestral"
            # Samples are drawn at the trained loop count, whose flags came last.
            lines.append(
                f"generation --count {SAMPLES} {flags} --judge {shlex.quote(str(judge))} "
                f"--temperatures {_BASELINE_TEMPERATURES if is_cooled else 1}"
            )
    return lines
