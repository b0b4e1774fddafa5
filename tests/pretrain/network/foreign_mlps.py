"""MLPs as another package might write them, sound and faulty."""

import torch
import torch.nn.functional as F
from torch import nn


class Usual(nn.Module):
    """The MLP of a `gpt2` layer, with the same initial values."""

    def __init__(self, width, mlp_width):
        super().__init__()
        self.up, self.down = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class Sparse(nn.Module):
    """Each token takes one expert. One that no token chooses stays out of the graph."""

    def __init__(self, width, mlp_width, *, count=24):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Parameter(nn.init.normal_(torch.empty(count, mlp_width, width), std=0.2))
        self.down = nn.ModuleList(nn.Linear(mlp_width, width) for _ in range(count))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(1).max(1)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = chosen == number
            y[rows] = self.down[number](F.gelu(x[rows] @ self.up[number].T))
        return gates[:, None] * y


class Mixing(Usual):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class MixingInTraining(Usual):
    def forward(self, x):
        return super().forward(F.dropout(x) + x.roll(-1, 0) if self.training else x)


class Capacity(Usual):
    """Two experts, which random states never fill."""

    def forward(self, x):
        first = x[:, 0] > 0
        place = torch.where(first, first.cumsum(0), (~first).cumsum(0))
        return super().forward(x) * (place <= max(8, 0.8 * len(x)))[:, None]


class Float32(Usual):
    def forward(self, x):
        return super().forward(x.float())


class Adaptive(Usual):
    def forward(self, x):
        y, rows = x.clone(), x[:, 0] > 0
        y[rows] = super().forward(x[rows])
        return y


class Uncounted(Usual):
    def forward(self, x):
        return self.down((x[:, None] * self.up.weight).sum(2))


class Buffered(Usual):
    def __init__(self, width, mlp_width):
        super().__init__(width, mlp_width)
        self.register_buffer("scale", torch.ones(width), persistent=False)


class Unsaved(Usual):
    def __init__(self, width, mlp_width):
        super().__init__(width, mlp_width)
        self.scale = torch.randn(width)


class Narrow(Usual):
    def forward(self, x):
        return super().forward(x)[:, :1]


class Broken(Usual):
    def forward(self, x):
        return self.down(x)
