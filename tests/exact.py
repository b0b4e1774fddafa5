"""A stand-in network that is the exact denoiser of a known distribution over short rows."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch

from pretrain.network.config import NetworkConfig
from tests import oracle


class ExactDenoiser:
    """`joint` [K, K, ...] gives each row's probability. Token K is the mask.

    Its hidden state is log f, and its head is the identity.
    """

    def __init__(self, joint, noise="masked", *, posterior=False):
        self.size, length = joint.shape[0], joint.ndim
        self.noise, self.posterior = noise, posterior
        self.rows = torch.tensor(list(itertools.product(range(self.size), repeat=length)))
        self.chances = torch.as_tensor(np.ravel(joint)).double()
        vocab = self.size + 1
        self.config = NetworkConfig(vocab, 1, 8, 1, 8, "swiglu", mask_id=self.size, length=length)
        self.output = oracle.random_network(self.config).output.requires_grad_(False)
        self.output.weight.data = torch.eye(vocab).double()
        self.embedding = SimpleNamespace(weight=self.output.weight)

    def output_length(self, inputs):
        return inputs.ids.shape[1]

    def __call__(self, inputs, *, output_positions=None, **_):
        x, sigma = inputs.ids, inputs.sigma
        same = x[:, None] == self.rows
        if self.noise == "masked":
            evidence = (same | (x[:, None] == self.size)).double()
        else:
            alpha = (-sigma.double()).exp()[:, None, None]
            evidence = alpha * same + (1 - alpha) / self.size
        weights = (self.chances * evidence.prod(2))[..., None].expand_as(evidence)
        if self.noise == "uniform" and not self.posterior:
            weights = weights / evidence
        tokens = torch.eye(self.size + 1).double()[self.rows]
        log_f = torch.einsum("bnl,nlv->blv", weights, tokens).clamp_min(1e-300).log()
        return log_f if output_positions is None else log_f.flatten(0, 1)[output_positions]
