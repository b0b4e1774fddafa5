"""Which samplers fit which noise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from data_pipeline.errors import UserError, unknown
from pretrain.sampling.autoregressive import decode_with_cache
from pretrain.sampling.masked_ancestral import joint_float32, reveal_first
from pretrain.sampling.ordered import leftmost_first, most_confident_first
from pretrain.sampling.process import Process, Sampling
from pretrain.sampling.uniform_ancestral import sample_uniform

# The first of each is the default.
SAMPLERS = {
    "masked": ("ancestral", "top-k", "left-to-right"),
    "uniform": ("ancestral", "greedy"),
    "none": ("left-to-right",),
}
_MODELS = {"masked": "a masked", "uniform": "a uniform-noise", "none": "an autoregressive"}


def settings_for(noise: str, length: int, trained_loops: int, **given: Any) -> Sampling:
    """The given settings over a model's defaults. None counts as not given."""
    given = {key: value for key, value in given.items() if value is not None}
    sampler = given.setdefault("sampler", SAMPLERS[noise][0])
    if sampler not in (known := {name for names in SAMPLERS.values() for name in names}):
        raise unknown("sampler", sampler, known)
    if sampler not in SAMPLERS[noise]:
        raise UserError(
            f"the {sampler} sampler does not fit {_MODELS[noise]} model; "
            f"use {' or '.join(SAMPLERS[noise])}"
        )
    ordered = sampler in ("top-k", "left-to-right")
    defaults: dict[str, Any] = {
        "steps": length,
        "loops": trained_loops,
        "temperature": float(noise == "none" or not ordered),
    }
    settings = Sampling(**defaults | given)
    check_loops(noise, trained_loops, settings.loops, settings.adaptive)
    if ordered and settings.precision == "float32":
        raise UserError("the float32 draw is a mode of the ancestral and greedy samplers only")
    if "top_k" in given and sampler != "top-k":
        raise UserError(
            "--top-k is the positions a step of --sampler top-k; to cut the vocabulary, use --top-p"
        )
    return settings


def check_loops(noise: str, trained_loops: int, loops: int, adaptive: float | None) -> None:
    if trained_loops == 1 and (loops > 1 or adaptive is not None):
        raise UserError("this model was trained without loops; leave --loops and --adaptive out")
    if noise == "none" and adaptive is not None:
        raise UserError(
            "adaptive stopping looks at the whole sequence, which an autoregressive model must not"
        )


@torch.no_grad()
def fill(process: Process, noise: str, *, predicts_posterior: bool) -> None:
    ancestral = reveal_first if process.settings.precision == "float64" else joint_float32
    uniform = partial(sample_uniform, predicts_posterior=predicts_posterior)
    samplers: dict[tuple[str, str], Callable[[Process], None]] = {
        ("masked", "ancestral"): ancestral,
        ("masked", "top-k"): most_confident_first,
        ("masked", "left-to-right"): leftmost_first,
        ("uniform", "ancestral"): partial(uniform, greedy=False),
        ("uniform", "greedy"): partial(uniform, greedy=True),
        ("none", "left-to-right"): decode_with_cache,
    }
    if process.free.any():
        samplers[noise, process.settings.sampler](process)
