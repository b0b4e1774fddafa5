"""What SDTT and DCD share: rounds, each with twice the step and the last student as teacher."""

from typing import Annotated

from pydantic import Field

from pretrain.objectives.interface import Objective, stage


class Distillation(Objective):
    uses_target = True

    rounds: Annotated[int, Field(ge=1, le=20)] = 5
    # Without `init_from`, this recipe is trained first, on this share of the budget.
    teacher: str
    teacher_share: Annotated[float, Field(gt=0, lt=1)] = 2 / 3

    def doubling(self, progress: float) -> int:
        return 1 << stage(progress, self.rounds)

    def target_decay(self, before: float, after: float, rate: float) -> float:
        return 1.0 if stage(before, self.rounds) == stage(after, self.rounds) else 0.0
