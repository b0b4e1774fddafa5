"""Tokens are replaced by random ones. The forward process is in `pretrain.noise.uniform`."""

from functools import partial

from pretrain.noise_kinds.kind import NoiseKind, Sampler
from pretrain.sampling.uniform_ancestral import refine

NOISE = NoiseKind(
    name="uniform",
    model_phrase="a uniform-noise model",
    usage=(
        "`generate` also fills in any mask tokens. A plain call needs `sigma`, the noise level "
        "-log(alpha), as a tensor with one value a row."
    ),
    needs_time=True,
    fits_float16=False,
    logit_copies=6,
    samplers={
        "ancestral": Sampler(
            calls=partial(refine, greedy=False), takes_steps=True, default_temperature=1.0
        ),
        "greedy": Sampler(
            calls=partial(refine, greedy=True), takes_steps=True, default_temperature=1.0
        ),
    },
    answering_sampler="greedy",
    gsm8k_decodings=[{"sampler": "greedy"}],
)
