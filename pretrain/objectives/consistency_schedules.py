"""How CDLM's settings move during a run: the anchor's weight, the step size and the target."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from pretrain.draws import Floats
from pretrain.formats.settings import Count, Fraction, Rate
from pretrain.objectives.interface import Moment, TrainingTimes, stage

STAGES = 5

StepSize = Annotated[float, Field(gt=0)]


class ConsistencySchedules(TrainingTimes):
    kappa: Fraction = 0.4
    # "shared": every row has both losses, and kappa is the anchor's weight.
    # "split": a share kappa of the rows have only the anchor loss, and the rest only the other.
    anchor_rows: Literal["split", "shared"] = "shared"
    # "above_delta": a pair's t is drawn given t >= delta.
    # "all": it is drawn as MDLM's is, and s = max(t - delta, 0).
    pair_times: Literal["above_delta", "all"] = "above_delta"
    # Before this share of the run there is only the anchor, so a step is MDLM's, and costs as much.
    begin: Rate = 0.0
    delta_min: StepSize = 1 / 8
    delta_max: StepSize = 5 / 8
    delta_schedule: Literal["random", "staged", "increasing", "decreasing"] = "random"
    # From `late_from` on, kappa and delta_max move linearly to their late values, and the target
    # is no longer an average but a hard copy, taken `late_copies` times.
    late_from: Fraction = 1.0
    late_kappa: Fraction = 0.2
    late_delta_max: StepSize = 3 / 8
    late_copies: Count = 5

    @model_validator(mode="after")
    def _steps_fit(self) -> Self:
        largest_steps = {"delta_max": self.delta_max}
        if self.late_from < 1:
            largest_steps["late_delta_max"] = self.late_delta_max
        for key, delta in largest_steps.items():
            if delta > 1:
                raise ValueError(f"objective.{key} is above 1, which would give s = t - delta < 0")
            if delta < self.delta_min:
                raise ValueError(f"objective.{key} is below objective.delta_min")
        return self

    def _late(self, progress: float) -> float:
        """Say how far the late phase has come, from 0 to 1."""
        if self.late_from == 1 or progress <= self.late_from:
            return 0
        return (progress - self.late_from) / (1 - self.late_from)

    def kappa_at(self, progress: float) -> float:
        if progress < self.begin:
            return 1.0
        return self.kappa + (self.late_kappa - self.kappa) * self._late(progress)

    @property
    def always_runs_target(self) -> bool:
        """Whether every row of every step has a consistency loss. Such a plan is quick to sum."""
        has_consistency = max(self.kappa, self.late_kappa) < 1 and not self.begin
        return self.anchor_rows == "shared" and has_consistency

    def anchors(self, rows: int, moment: Moment) -> int:
        """Count the rows that have no consistency loss, and so need no pass of the target."""
        if self.always_runs_target:
            return 0
        kappa = self.kappa_at(moment.progress)
        if self.anchor_rows == "shared":
            return rows if kappa == 1 else 0
        # Rounded at random, so that the mean is exact.
        unrounded = kappa * rows + moment.coin
        if isinstance(unrounded, np.ndarray):
            # The plan asks about many steps at once.
            return np.minimum(unrounded.astype(np.int64), rows)
        return min(int(unrounded), rows)

    def step_sizes(self, u: Floats, progress: float) -> Floats:
        """Return each row's delta = t - s, for its uniform draw u."""
        most = self.delta_max + (self.late_delta_max - self.delta_max) * self._late(progress)
        heights: dict[str, Floats | float] = {
            "random": u,
            "staged": stage(progress, STAGES) / (STAGES - 1),
            "increasing": progress,
            "decreasing": 1 - progress,
        }
        height = np.broadcast_to(heights[self.delta_schedule], u.shape)
        return self.delta_min + (most - self.delta_min) * height

    def target_decay(self, before: float, after: float, rate: float) -> float:
        if after < self.late_from or self.late_from == 1:
            return rate
        stage_before = stage(self._late(before), self.late_copies)
        stage_after = stage(self._late(after), self.late_copies)
        is_copied = before < self.late_from or stage_before != stage_after
        return 0.0 if is_copied else 1.0
