"""A mixture of SwiGLU experts, with the two losses of LLaDA-MoE's router (arXiv 2509.24389)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Expert(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """Each token takes the `active` experts, which together are as wide as the usual MLP."""

    def __init__(
        self,
        width: int,
        mlp_width: int,
        *,
        count: int = 8,
        active: int = 2,
        balance: float = 0.01,
        z_loss: float = 0.001,
    ) -> None:
        super().__init__()
        self.active = active
        self.balance = balance
        self.z_loss = z_loss
        self.router = nn.Linear(width, count, bias=False)
        self.experts = nn.ModuleList(Expert(width, mlp_width // active) for _ in range(count))

    def forward(self, x: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        scores = self.router(x).float()
        top, chosen = scores.topk(self.active)
        gates = top.softmax(2).to(x.dtype).flatten(0, 1)
        states = x.flatten(0, 1)
        y = torch.zeros_like(states)
        for number, expert in enumerate(self.experts):
            tokens, choice = torch.where(chosen.flatten(0, 1) == number)
            y.index_add_(0, tokens, gates[tokens, choice, None] * expert(states[tokens]))
        return y.view_as(x), self.router_loss(scores, chosen, attended)

    def router_loss(self, scores: Tensor, chosen: Tensor, attended: Tensor) -> Tensor:
        """Balance each row by itself, so that the loss is the same on any ranks.

        With f_i the share of choices and P_i the mean probability, balance is N sum_i f_i P_i.
        """
        count = len(self.experts)
        weights = (attended / attended.sum(1, keepdim=True))[..., None]
        f = (weights * F.one_hot(chosen, count).sum(2)).sum(1) / self.active
        p = (weights * scores.softmax(2)).sum(1)
        z = (weights * scores.logsumexp(2, keepdim=True).square()).sum((1, 2))
        return self.balance * count * (f * p).sum(1) + self.z_loss * z
