"""Tokens are replaced by random ones. The forward process is in `pretrain.noise.uniform`."""

from pretrain.noise_kinds.kind import NoiseKind, Sampler
from pretrain.sampling.uniform_ancestral import refine, refine_greedily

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
    samplers={"ancestral": Sampler(refine), "greedy": Sampler(refine_greedily)},
    answering_sampler="greedy",
    gsm8k_decodings=[{"sampler": "greedy"}],
)
