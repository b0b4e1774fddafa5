"""Tokens are replaced by the mask. The forward process is in `pretrain.noise.masked`."""

from pretrain.noise_kinds.kind import NoiseKind, Sampler
from pretrain.sampling.masked_ancestral import random_order
from pretrain.sampling.ordered import leftmost_first, spread
from pretrain.sampling.remasking import remask
from pretrain.sampling.surest_first import above_threshold, most_confident_first, within_entropy

NOISE = NoiseKind(
    name="masked",
    model_phrase="a masked model",
    usage="`generate` also fills in any mask tokens, and a plain call predicts the tokens there.",
    has_masks=True,
    patterns=("full", "blocks"),
    samplers={
        "ancestral": Sampler(random_order),
        "spread": Sampler(spread, has_one_path=True),
        "remask": Sampler(remask),
        "threshold": Sampler(above_threshold, has_one_path=True),
        "entropy-bound": Sampler(within_entropy, has_one_path=True),
        "top-k": Sampler(most_confident_first, default_temperature=0.0, has_one_path=True),
        "left-to-right": Sampler(leftmost_first, default_temperature=0.0, has_one_path=True),
    },
    answering_sampler="left-to-right",
    gsm8k_decodings=[{"sampler": "top-k", "top_k": 2}, {"sampler": "top-k", "top_k": 3}],
)
