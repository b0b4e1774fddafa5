"""How a method draws its training times. A row's weight stays that of the bound.

With any but uniform times, training therefore stresses some noise levels over others, and its loss
is no longer the bound. `likelihood_example` always draws uniform times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from pretrain.draws import Draws, Floats
from pretrain.noise import schedule
from pretrain.objectives.interface import Objective

Shape = Annotated[float, Field(ge=0.5, le=100)]

# Nearly clean rows have few masks to learn from, and nearly masked rows have no context.
BELL = (3.0, 3.0)


@dataclass(frozen=True)
class TimedDraws(Draws):
    """A training step's draws, which carry the law of its times to code that has no objective."""

    time_quantile: Callable[[Floats], Floats]


def random_times(draws: Draws) -> Floats:
    """Those of `objective.times` in a training step, and uniform ones in a likelihood."""
    u = draws.stratified("time")
    return schedule.training_time(draws.time_quantile(u) if isinstance(draws, TimedDraws) else u)


class TrainingTimes(Objective):
    # "bell" is Beta(3, 3), and a pair [a, b] is Beta(a, b).
    times: Literal["uniform", "bell"] | tuple[Shape, Shape] = "uniform"

    def training_draws(self, draws: Draws) -> Draws:
        return TimedDraws(**vars(draws), time_quantile=self.time_quantile)

    def draw_times(self, draws: Draws, rows: range | None = None) -> Floats:
        """Stratified over the global batch, or over some of its rows."""
        return schedule.training_time(self.time_quantile(draws.stratified("time", rows)))

    def time_quantile(self, u: Floats) -> Floats:
        if self.times == "uniform":
            return u
        from scipy.special import betaincinv

        return betaincinv(*self._beta, u)

    def time_cdf(self, t: Floats) -> Floats:
        from scipy.special import betainc

        return betainc(*self._beta, t)

    @property
    def _beta(self) -> tuple[float, float]:
        if isinstance(self.times, tuple):
            return self.times
        return BELL if self.times == "bell" else (1.0, 1.0)
