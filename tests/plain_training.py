"""A whole run in plain PyTorch, in one process and on whole tensors."""

import copy
import re

import numpy as np
import torch

from pretrain.data.batches import Rows
from pretrain.draws import Draws
from pretrain.training.step.learner import initial_network
from tests import oracle


def newton_schulz(matrix):
    """The iteration, applied to the singular values."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-20)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return ((u * s) @ vh).to(matrix.dtype)


class PlainOptimizer:
    """AdamW, with Muon for the blocks' matrices if the settings ask for it."""

    def __init__(self, network, settings):
        self.settings = settings
        self.gated = network.config.block == "swiglu"
        self.narrowing = (settings.base_width or network.config.width) / network.config.width
        self.by_muon = {}
        groups = []
        for name, weight in network.weights().items():
            in_block = bool(re.search(r"\.(qkv|out|up|down)\.weight", name))
            if in_block and settings.kind == "muon":
                self.by_muon[name] = (weight, torch.zeros_like(weight))
                continue
            ratios = {
                "embedding.weight": settings.embedding_lr_ratio,
                "output.weight": settings.output_lr_ratio * self.narrowing,
            }
            ratio = self.narrowing if in_block else ratios.get(name, 1)
            decay = settings.weight_decay if weight.ndim > 1 else 0
            groups.append({"params": [weight], "ratio": ratio, "weight_decay": decay})
        self.adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps)

    @torch.no_grad()
    def step(self, lr):
        for group in self.adamw.param_groups:
            group["lr"] = lr * group["ratio"]
        self.adamw.step()
        beta = self.settings.momentum
        rate = lr * self.narrowing**0.5
        for name, (weight, momentum) in self.by_muon.items():
            momentum.mul_(beta).add_(weight.grad)
            maps = 3 if "qkv" in name else 2 if "up" in name and self.gated else 1
            parts = (weight.grad + beta * momentum).chunk(maps)
            update = torch.cat([0.2 * max(x.shape) ** 0.5 * newton_schulz(x) for x in parts])
            weight -= rate * (update + self.settings.weight_decay * weight)


def train_in_plain_pytorch(plan):
    """The weights and their two averages, and each step's loss and gradient norm."""
    recipe, size = plan.recipe, plan.recipe.batch.size
    network, rows = initial_network(plan, torch.device("cpu")), Rows(plan.corpus, "train", 0)
    ema, target = copy.deepcopy(network), copy.deepcopy(network).eval()
    parameters = list(network.parameters())
    optimizer = PlainOptimizer(network, recipe.optimizer)
    lines = []
    for step in plan.steps():
        batch = rows.read((step.number - 1) * size + np.arange(size))
        draws = Draws(0, step.number, np.arange(size), size)
        example = recipe.objective.example(batch, draws, step.moment)
        arguments = (batch, example, step.moment, network, target, step.loops)
        loss = oracle.dense_loss(recipe.objective, *arguments) / batch.corruptible.sum()
        network.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, recipe.optimizer.clip)
        optimizer.step(plan.learning_rate(step.moment.progress))
        eval_rate = min(recipe.ema.eval, (1 + step.number) / (10 + step.number))
        target_rate = recipe.objective.target_decay(
            step.moment.progress, step.progress_after, recipe.ema.target
        )
        for average, rate in ((ema, eval_rate), (target, target_rate)):
            for old, new in zip(average.parameters(), parameters, strict=True):
                old.data = rate * old.data + (1 - rate) * new.data
        lines.append((loss.item(), norm.item()))
    return {"weights": network, "ema": ema, "target": target}, lines
