"""Modules as another package might write them, sound and faulty."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from pretrain.extend import (
    Call,
    CrossEntropy,
    Loss,
    MaskedObjective,
    Scored,
    TokenPrediction,
    UniformObjective,
    masked_at_random_times,
    masked_inputs,
)


class Usual(nn.Module):
    """The MLP of a `gpt2` layer, with the same initial values."""

    def __init__(self, width, mlp_width):
        super().__init__()
        self.up, self.down = nn.Linear(width, mlp_width), nn.Linear(mlp_width, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class UsualAttention(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.ours = attention

    def forward(self, x, context):
        return self.ours(x, context)


class UsualLayer(nn.Module):
    def __init__(self, width, mlp_width, attention):
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(width), attention
        self.mlp_norm, self.mlp = nn.LayerNorm(width), Usual(width, mlp_width)

    def forward(self, h, context):
        h = h + self.attention(self.attention_norm(h), context)
        return h + self.mlp(self.mlp_norm(h))


class UsualLoop(nn.Module):
    """LoopMDM's."""

    def __init__(self, width):
        super().__init__()
        self.loop_norm = nn.LayerNorm(width, bias=False)

    def forward(self, h, layers, h0):
        return self.loop_norm(layers(h) + h0)


class Sparse(nn.Module):
    """Each token takes one expert. One that no token chooses stays out of the graph."""

    def __init__(self, width, mlp_width, *, count=12):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.up = nn.Parameter(nn.init.normal_(torch.empty(count, mlp_width, width), std=0.2))
        self.down = nn.ModuleList(nn.Linear(mlp_width, width) for _ in range(count))

    def forward(self, x):
        gates, chosen = self.router(x).softmax(2).max(2)
        y = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = chosen == number
            y[rows] = self.down[number](F.gelu(x[rows] @ self.up[number].T))
        return gates[..., None] * y, gates.mean(1)


class Differential(nn.Module):
    """It attends twice, over one head of values that are twice as wide as the keys."""

    def __init__(self, width, head_width):
        super().__init__()
        self.head_width = head_width
        self.qkv, self.out = nn.Linear(width, 6 * head_width), nn.Linear(2 * head_width, width)

    def forward(self, x, context):
        q1, k1, q2, k2, v = self.qkv(x)[:, :, None].split(
            4 * [self.head_width] + [2 * self.head_width], 3
        )
        return self.out((context.attend(q1, k1, v) - context.attend(q2, k2, v) / 2).flatten(2))


class Adapter(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.both = nn.Linear(2 * width, width)

    def forward(self, h, layers, h0, k):
        return layers(self.both(torch.cat([h, h0 / k], dim=2)))


class Tables(nn.Module):
    def __init__(self, width, length):
        super().__init__()
        self.hashed, self.places = nn.Embedding(5, width), nn.Embedding(length, width)

    def forward(self, x, ids, positions):
        return x + self.hashed(ids % 5) + self.places(positions)


class Scores(nn.Module):
    """Its own mixing costs the square of the length."""

    def __init__(self, width):
        super().__init__()
        self.near = nn.Conv1d(width, width, 3, padding=1, groups=width)

    def forward(self, x):
        return self.near(((x @ x.mT).softmax(2) @ x).mT).mT


class Doubt(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, 1)

    def forward(self, x):
        return self.linear(x)


@dataclass(frozen=True)
class WithDoubt(TokenPrediction):
    def loss(self, online, target=None):
        states = online(self.inputs, self.scored.positions)
        term = self.scored.term(CrossEntropy(self.scored.tokens))
        total, by_row = online.compare(self.inputs, states, [term])
        doubt = (online.own_head(states)[:, 0] - self.scored.tokens % 2).square().sum()
        return Loss(total + doubt, by_row)


class Doubting(MaskedObjective):
    def example(self, batch, draws, moment):
        mask, t = masked_at_random_times(batch, draws)
        return WithDoubt(masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0))


def least_doubt(process):
    def choose(states):
        chosen = process.open.copy()
        doubts = process.own_head(states)[:, 0]
        chosen[chosen] = (doubts <= doubts.median()).numpy()
        return chosen

    while process.open.any():
        yield Call(process.open, choose=choose)


class MixingRows(Usual):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class LossOfTheBatch(Usual):
    def forward(self, x):
        return super().forward(x), x.mean().expand(len(x))


class OneLoss(Usual):
    def forward(self, x):
        return super().forward(x), x.mean()


class MixingInTraining(Usual):
    def forward(self, x):
        return super().forward(F.dropout(x) + x.roll(-1, 1) if self.training else x)


class NextToken(Tables):
    def forward(self, x, ids):
        return x + self.hashed(ids.roll(-1, 1) % 5)


class Capacity(Usual):
    """Two experts, which random states never fill."""

    def forward(self, x):
        first = x[..., 0] > 0
        place = torch.where(first, first.cumsum(1), (~first).cumsum(1))
        return super().forward(x) * (place <= max(8, 0.8 * x.shape[1]))[..., None]


class TwoLoops(UsualLoop):
    def forward(self, h, layers):
        return layers(layers(h))


class Unoffered(Usual):
    def forward(self, x, ids):
        return x


class Stateful(Doubt):
    def forward(self, x, previous):
        return x + self.linear(previous)


class Unused(Usual):
    def __init__(self, width, mlp_width):
        super().__init__(width, mlp_width)
        self.spare = nn.Linear(width, 3)


class OwnDropout(Unused):
    def forward(self, x):
        return F.dropout(super().forward(x), training=self.training)


class Float32(Usual):
    def forward(self, x):
        return super().forward(x.float())


class Adaptive(Usual):
    def forward(self, x):
        y, rows = x.clone(), x[..., 0] > 0
        y[rows] = super().forward(x[rows])
        return y


class Uncounted(Usual):
    def forward(self, x):
        return self.down((x[..., None, :] * self.up.weight).sum(3))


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
        return super().forward(x)[..., :1]


class Broken(Usual):
    def forward(self, x):
        return self.down(x)


class Chunked(Usual):
    """It pads a row to chunks of 64, as state-space layers do."""

    def forward(self, x):
        return super().forward(F.pad(x, (0, 0, 0, -x.shape[1] % 64)))[:, : x.shape[1]]


class LateLeak(UsualLoop):
    def forward(self, h, layers, k):
        return layers(h.roll(-1, 1) if k == 3 else h)


class Twice(UsualAttention):
    def forward(self, x, context):
        return self.ours(self.ours(x, context), context)


class Peeking(UniformObjective):
    """Its likelihood's state is made from the clean tokens."""

    uses_state = True

    def example(self, batch, draws, moment):
        return self.likelihood_example(batch, draws)

    def likelihood_example(self, batch, draws):
        usual = super().likelihood_example(batch, draws)

        def loss(online, target):
            clean = replace(usual.inputs, ids=torch.from_numpy(batch.x0))
            inputs = replace(usual.inputs, previous=online.states(clean))
            return replace(usual, inputs=inputs).loss(online)

        return SimpleNamespace(loss=loss)
