"""The plain dense formula of every loss, on whole logits and with autograd.

It shares no code with the vocabulary head or the losses. It does take the noisy rows and their
times from the objective's example, and the hidden states from our network. The tests in `noise/`
check those draws, and those in `network/` compare the network with a plain DiT and with Llama.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from pretrain.network.config import CAUSAL, FULL, NetworkConfig
from pretrain.network.transformer import LoopedTransformer

EPS = 1e-3


def random_network(config=None, seed=0, causal=False, **shape):
    """Build a float64 network with no weight at zero, so that every path carries signal."""
    shape.setdefault("pattern", CAUSAL if causal else FULL)
    small = {"vocab": 11, "layers": 3, "width": 8, "heads": 2, "mlp_width": 12, "mask_id": 10}
    torch.manual_seed(seed)
    network = LoopedTransformer(config or NetworkConfig(**small | {"loop_start": 1} | shape))
    for parameter in network.double().parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return network


def probabilities(network, inputs, loops):
    """f(x) [B, L, V], with the mask logit removed."""
    if inputs.mixture is not None:
        mixed = (network.embedding(inputs.ids) * inputs.mixture[..., None]).sum(2)
        inputs = replace(inputs, ids=mixed, mixture=None)
    hidden = network(inputs, loops=loops)
    logits = F.linear(hidden, network.output.weight, network.output.bias)
    removed = torch.arange(logits.shape[-1]) == network.config.mask_id
    return logits.masked_fill(removed, -1e6).softmax(-1)


def kl(p, q):
    return (p * (p.clamp_min(1e-37).log() - q.clamp_min(1e-37).log())).sum(-1)


def jsd(p, q):
    return (kl(p, (p + q) / 2) + kl(q, (p + q) / 2)) / 2


def time_of(inputs):
    return -torch.expm1(-inputs.sigma.double()) / (1 - EPS)


def one_hot(ids, like):
    return F.one_hot(torch.as_tensor(ids), like.shape[-1]).to(like)


def masked_diffusion(objective, batch, example, moment, network, target, loops):
    f = probabilities(network, example.inputs, loops)
    masked = example.inputs.ids == network.config.mask_id
    divisor = masked.sum(1) if objective.masking == "exact_count" else time_of(example.inputs)
    return (masked * kl(one_hot(example.inputs.clean, f), f) / divisor.view(len(f), -1)).sum()


def autoregressive(objective, batch, example, moment, network, target, loops):
    f = probabilities(network, example.inputs, loops)[:, :-1]
    following = F.one_hot(torch.from_numpy(batch.x0[:, 1:]), f.shape[-1]).to(f)
    return (torch.from_numpy(batch.corruptible[:, 1:]) * kl(following, f)).sum()


def autoregressive_drafting(objective, batch, example, moment, network, target, loops):
    inputs = example.inputs
    if moment.progress < objective.begin:
        return autoregressive(objective, batch, example, moment, network, target, loops)
    noisy, clean = probabilities(network, inputs, loops).chunk(2, dim=1)
    following = one_hot(batch.x0[:, 1:], clean)
    causal = (torch.from_numpy(batch.corruptible[:, 1:]) * kl(following, clean[:, :-1])).sum()
    weights = torch.zeros(2 * inputs.ids.numel()).double()
    weights[example.scored.positions] = example.scored.weights
    weights = weights.view(len(noisy), -1)[:, : batch.length]
    assert ((weights >= objective.weight) == (inputs.ids == network.config.mask_id)).all()
    return causal + (weights * kl(one_hot(batch.x0, noisy), noisy)).sum()


def divergence(name, goal, f, *, to_token):
    """`to_token` [B, L] marks the one-hot goals, which reverse KL needs smoothed."""
    if name == "reverse_kl":
        smooth = goal * (1 - 1e-4) + (1 - goal) * 1e-4 / (f.shape[-1] - 1)
        return kl(f, torch.where(to_token[..., None], smooth, goal))
    return jsd(goal, f) if name == "jsd" else kl(goal, f)


def consistency(objective, batch, example, moment, network, target, loops):
    """For a whole global batch, whose anchor rows come first."""
    f, t = probabilities(network, example.xt, loops), time_of(example.xt)
    if objective.noise == "masked":
        scored, weight = example.xt.ids == network.config.mask_id, 1 / t
        visible = example.xs.ids != network.config.mask_id
    else:
        scored, weight = torch.from_numpy(batch.corruptible), 1 / t.clamp(min=1 / 8)
        visible = torch.zeros_like(example.xs.ids, dtype=torch.bool)
    anchors = len(f) - len(example.xs.ids)
    anchor = "cross_entropy" if moment.progress < objective.warm else objective.anchor
    anchored = divergence(anchor, one_hot(batch.x0, f), f, to_token=scored)
    anchor_losses = (scored * anchored * weight[:, None]).sum(1)
    if anchors == len(f):
        return anchor_losses.sum()
    goal = probabilities(target, example.xs, loops).detach()
    goal = torch.where(visible[..., None], one_hot(example.xs.ids, f), goal)
    paired = divergence(objective.divergence, goal, f[anchors:], to_token=visible)
    agreement = (scored[anchors:] * paired / (t[anchors:] - time_of(example.xs))[:, None]).sum()
    if objective.anchor_rows == "split":
        return anchor_losses[:anchors].sum() + agreement
    kappa = objective.kappa_at(moment.progress)
    return kappa * anchor_losses.sum() + (1 - kappa) * agreement


masked_consistency = uniform_consistency = consistency


def uniform_bound(f, x0, xt, alpha, real, *, leave_one_out=False):
    """sum_j [H - R + R log(R / H)] [B, L], over the `real` tokens."""
    size, alpha, at_xt = real.sum(), alpha[:, None, None], one_hot(xt, f)
    if leave_one_out:
        f = f / (alpha * at_xt + (1 - alpha) / size)
        f = f / f.sum(-1, keepdim=True)
    a, b = (size * alpha * x + 1 - alpha for x in (one_hot(x0, f), f))
    r, h = (x / (x * at_xt).sum(-1, keepdim=True) for x in (a, b))
    return (real * (h - r + r * (r / h).log())).sum(-1)


def uniform_diffusion(objective, batch, example, moment, network, target, loops):
    inputs = example.inputs
    f, alpha = probabilities(network, inputs, loops), (-inputs.sigma.double()).exp()
    real = torch.arange(f.shape[-1]) != network.config.mask_id
    xt, d_alpha = inputs.ids, -(1 - EPS)
    if inputs.mixture is not None:
        xt = inputs.ids.gather(2, inputs.mixture.argmax(2, keepdim=True))[..., 0]
        times = torch.linspace(0, 1, 2001).double().numpy()
        _, alphas, _ = objective.levels(times, int(real.sum()))
        slopes = np.gradient(alphas, times, edge_order=2)
        d_alpha = torch.from_numpy(np.interp(-alpha.numpy(), -alphas, slopes))
    bound = uniform_bound(f, batch.x0, xt, alpha, real) * torch.from_numpy(batch.corruptible)
    return (bound.sum(1) * -d_alpha / (real.sum() * alpha)).sum()


duo = uniform_diffusion


def dcd(objective, batch, example, moment, network, target, loops):
    f, goal = probabilities(network, example.xt, loops), probabilities(target, example.xs, loops)
    return (kl(f, goal.detach()) * torch.from_numpy(batch.corruptible)).sum()


def sdtt(objective, batch, example, moment, network, target, loops):
    masked = example.xt.ids == network.config.mask_id
    revealed = torch.zeros_like(masked)
    revealed[masked] = torch.isin(torch.arange(masked.sum()), example.revealed)
    first, xs = probabilities(target, example.xt, loops).detach(), example.xt.ids.clone()
    xs[revealed] = (first[revealed].cumsum(1) < example.u[:, None]).sum(1)
    second = probabilities(target, replace(example.xs, ids=xs), loops).detach()
    goal = torch.where(revealed[..., None], first, second)
    return (kl(probabilities(network, example.xt, loops), goal) * masked).sum()


def dense_loss(objective, *arguments):
    """The summed loss. A new objective needs a function of its name in this file."""
    return globals()[objective.kind](objective, *arguments)
