"""What `compare` evaluates, so that its report has a verdict on few steps."""

import shlex
from pathlib import Path

from pretrain.evaluation.few_step import STEPS
from pretrain.flops import Accountant
from pretrain.formats.model_config import ModelConfig
from pretrain.noise_kinds import noise_kind

ROWS = 256
SAMPLES = 64
_SAMPLERS = ("ancestral", "spread")
# The other methods' entropies should lie among the baseline's.
_BASELINE_TEMPERATURES = "0.8 0.9 1 1.1"


def cost_of_call(config: ModelConfig, loops: int) -> int:
    return Accountant(config.network).forward(loops)


def few_step_lines(
    config: ModelConfig, *, cheapest_call: int, judge: Path | None, is_baseline: bool
) -> list[str]:
    """Arguments of `pretrain eval RUN`. `cheapest_call` is the cost that sets equal FLOPs."""
    if config.network.causal:
        return [f"few-step --count {ROWS}"]
    noise = noise_kind(config.noise)
    # Under uniform noise, one more call follows the last step.
    last_calls = 0 if noise.has_masks else 1

    def steps_within(calls: set[int]) -> str:
        return " ".join(str(count - last_calls) for count in sorted(calls) if count > last_calls)

    lines = []
    for sampler in (name for name in _SAMPLERS if name in noise.samplers):
        for loops in sorted({1, config.loops}):
            at_equal_flops = {n * cheapest_call // cost_of_call(config, loops) for n in STEPS}
            steps = steps_within({*STEPS, *at_equal_flops})
            if config.network.pattern.kind == "blocks":
                # Its calls are many, but each runs only a block.
                steps = f"1 {config.length}"
            lines.append(
                f"few-step --count {ROWS} --sampler {sampler} --loops {loops} --steps {steps}"
            )
        if judge is not None and config.layout in ("packed", "padded"):
            is_cooled = is_baseline and sampler == "ancestral"
            lines.append(
                f"generation --count {SAMPLES} --sampler {sampler} "
                f"--steps {steps_within({*STEPS})} --judge {shlex.quote(str(judge))} "
                f"--temperatures {_BASELINE_TEMPERATURES if is_cooled else 1}"
            )
    return lines
