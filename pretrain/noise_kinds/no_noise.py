"""No noise at all: the autoregressive baseline predicts each token from those before it."""

from pretrain.noise_kinds.kind import NoiseKind, Sampler
from pretrain.sampling.ordered import leftmost_first

NOISE = NoiseKind(
    name="none",
    model_phrase="an autoregressive model",
    usage="The logits at each position predict the next token, and `generate` works.",
    patterns=("causal",),
    likelihood_is_bound=False,
    samplers={"left-to-right": Sampler(leftmost_first, has_one_path=True)},
    answering_sampler="left-to-right",
    gsm8k_decodings=[{"temperature": 0.0}],
)
