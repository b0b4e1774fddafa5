"""A mixture of experts: each token takes the `active` ones that a router scores highest."""

import torch
from torch import Tensor, nn


class Experts(nn.Module):
    def __init__(self, width: int, mlp_width: int, *, count: int = 8, active: int = 2) -> None:
        super().__init__()
        self.active = active
        self.router = nn.Linear(width, count, bias=False)
        hidden = mlp_width // active
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
            for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(self.active)
        gates = scores.softmax(1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, choice = torch.where(chosen == number)
            y = y.index_add(0, tokens, gates[tokens, choice, None] * expert(x[tokens]))
        return y
