"""Loopholing (arXiv 2510.19304): each call reads the hidden states of the call before it.

Training cannot unroll a sampler, so a pass without a gradient stands in for the earlier call.
"""

from dataclasses import dataclass, replace

from pydantic import Field
from torch import Tensor, nn

from pretrain.extend import (
    Batch,
    Denoiser,
    Draws,
    Example,
    Loss,
    MaskedObjective,
    Moment,
    Passes,
    Scored,
    TokenPrediction,
    masked_at_random_times,
    masked_inputs,
)


class Loophole(nn.Module):
    """e = E(x_t) + LayerNorm(h of the previous call). The gain starts at zero, as MDLM."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        nn.init.zeros_(self.norm.weight)

    def forward(self, x: Tensor, previous: Tensor) -> Tensor:
        return x + self.norm(previous)


@dataclass(frozen=True)
class SecondPass:
    """The `first` prediction again, now with the states of its own inputs."""

    first: TokenPrediction

    @property
    def projected(self) -> Passes:
        return self.first.projected

    def loss(self, online: Denoiser, target: Denoiser | None) -> Loss:
        inputs = self.first.inputs
        with_state = replace(inputs, previous=online.states(inputs))
        return replace(self.first, inputs=with_state).loss(online)


class Loopholing(MaskedObjective):
    uses_state = True

    # The share of the steps with two passes. The others train a sampler's first call.
    share: float = Field(default=0.5, gt=0, lt=1)

    def passes(self, rows: int, moment: Moment) -> Passes:
        return Passes(rows, states_only=rows if moment.coin < self.share else 0)

    def example(self, batch: Batch, draws: Draws, moment: Moment) -> Example:
        mask, t = masked_at_random_times(batch, draws)
        first = TokenPrediction(masked_inputs(batch, mask, t), Scored.of(mask, 1 / t, batch.x0))
        return SecondPass(first) if moment.coin < self.share else first

    def likelihood_example(self, batch: Batch, draws: Draws) -> Example:
        """This is MDLM's bound for the model that makes both passes at every step."""
        return SecondPass(super().likelihood_example(batch, draws))
