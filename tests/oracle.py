"""The plain dense formula of every loss. Nothing here shares code with the fast path."""

import torch
import torch.nn.functional as F

from pretrain.network.config import NetworkConfig
from pretrain.network.transformer import LoopedTransformer

EPS = 1e-3


def random_network(config=None, seed=0, **shape):
    """In float64, with no weight at zero, so that every path carries signal."""
    small = {"vocab": 11, "layers": 3, "width": 8, "heads": 2, "mlp_width": 12, "mask_id": 10}
    torch.manual_seed(seed)
    network = LoopedTransformer(config or NetworkConfig(**small | {"loop_start": 1} | shape))
    for parameter in network.double().parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network


def probabilities(network, inputs, loops):
    """f(x) [B, L, V], with the mask logit removed."""
    hidden = network(inputs.ids, loops=loops, attended=inputs.attended, sigma=inputs.sigma)
    logits = F.linear(hidden, network.output.weight, network.output.bias)
    removed = torch.arange(logits.shape[-1]) == network.config.mask_id
    return logits.masked_fill(removed, -1e6).softmax(-1)


def kl(p, q):
    return (p * (p.clamp_min(1e-37).log() - q.clamp_min(1e-37).log())).sum(-1)


def jsd(p, q):
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def time_of(inputs):
    return -torch.expm1(-inputs.sigma.double()) / (1 - EPS)


def masked_diffusion(objective, batch, example, moment, network, target, loops):
    f = probabilities(network, example.inputs, loops)
    clean = F.one_hot(torch.from_numpy(batch.x0), f.shape[-1]).to(f)
    masked = example.inputs.ids == network.config.mask_id
    return (masked * kl(clean, f) / time_of(example.inputs)[:, None]).sum()


def autoregressive(objective, batch, example, moment, network, target, loops):
    f = probabilities(network, example.inputs, loops)[:, :-1]
    following = F.one_hot(torch.from_numpy(batch.x0[:, 1:]), f.shape[-1]).to(f)
    return (torch.from_numpy(batch.corruptible[:, 1:]) * kl(following, f)).sum()


def consistency(objective, batch, example, moment, network, target, loops):
    """For a whole global batch, whose anchor rows come first."""
    f = probabilities(network, example.xt, loops)
    clean = F.one_hot(torch.from_numpy(batch.x0), f.shape[-1]).to(f)
    masked, t = example.xt.ids == network.config.mask_id, time_of(example.xt)
    anchors = len(f) - len(example.xs.ids)
    cross_entropy = objective.anchor == "cross_entropy" or moment.progress < objective.warm
    anchored = (kl if cross_entropy else jsd)(clean, f) / t[:, None]
    total = (masked * anchored)[:anchors].sum()
    if anchors == len(f):
        return total
    with torch.no_grad():
        goal = probabilities(target, example.xs, loops)
    visible = example.xs.ids != network.config.mask_id
    goal = torch.where(visible[..., None], F.one_hot(example.xs.ids, f.shape[-1]).to(f), goal)
    delta = t[anchors:] - time_of(example.xs)
    return total + (masked[anchors:] * jsd(goal, f[anchors:]) / delta[:, None]).sum()


def dense_loss(objective, *arguments):
    """The summed loss. A new objective needs a function of its name in this file."""
    return globals()[objective.kind](objective, *arguments)
