"""Tokens are replaced by the mask. The forward process is in `pretrain.noise.masked`."""

from pretrain.noise_kinds.kind import NoiseKind, Sampler
from pretrain.sampling.masked_ancestral import random_order
from pretrain.sampling.ordered import leftmost_first, most_confident_first

NOISE = NoiseKind(
    name="masked",
    model_phrase="a masked model",
    usage="`generate` also fills in any mask tokens, and a plain call predicts the tokens there.",
    has_masks=True,
    samplers={
        "ancestral": Sampler(calls=random_order, takes_steps=True, default_temperature=1.0),
        "top-k": Sampler(calls=most_confident_first, takes_steps=False, default_temperature=0.0),
        "left-to-right": Sampler(calls=leftmost_first, takes_steps=False, default_temperature=0.0),
    },
    answering_sampler="left-to-right",
    gsm8k_decodings=[{"sampler": "top-k", "top_k": 2}, {"sampler": "top-k", "top_k": 3}],
)
