"""The rate at which one device spends a budget, from a saved `pretrain bench --json`."""

import json
import logging
from pathlib import Path

from pydantic import BaseModel, Field, PositiveInt, ValidationError

from data_pipeline.errors import UserError
from pretrain.planning.plan import Plan
from pretrain.planning.step_layout import StepLayout
from pretrain.recipe.precedence import read_settings_text

logger = logging.getLogger(__name__)


class Measurement(BaseModel):
    """`flops_per_second` is of all ranks, in the FLOPs that a budget is charged."""

    recipe: str
    parameters: int
    convention: str
    device: str
    ranks: PositiveInt
    zero_stage: int
    micro_batch: int
    timed_accumulation: int
    flops_per_second: float = Field(gt=0, allow_inf_nan=False)

    @property
    def device_type(self) -> str:
        """Only a CPU's name ends with its number of threads."""
        return "cpu" if self.device.endswith(" threads") else "cuda"


def read_measurement(path: Path, plan: Plan) -> Measurement:
    try:
        measured = Measurement.model_validate(json.loads(read_settings_text(path)))
    except (ValidationError, ValueError, RecursionError):
        raise UserError(f"{path} is not the output of `pretrain bench --json`; save that") from None
    if measured.convention != plan.recipe.budget.convention:
        raise UserError(
            f"{path} counts FLOPs under budget.convention = {measured.convention}; "
            "run `pretrain bench` with this run's flags"
        )
    return measured


def warn_of_differences(path: Path, measured: Measurement, plan: Plan, layout: StepLayout) -> None:
    split = layout.split
    pairs = {
        "recipe": (measured.recipe, plan.recipe.name),
        "parameters": (measured.parameters, plan.parameters),
        "ranks": (measured.ranks, split.ranks),
        "ZeRO stage": (measured.zero_stage, layout.deepspeed.stage),
        "batch.micro": (measured.micro_batch, split.micro),
        "micro-batches a step": (measured.timed_accumulation, split.accumulation),
    }
    if others := [f"{key} {was}, not {now}" for key, (was, now) in pairs.items() if was != now]:
        logger.warning("the hours are approximate: %s measured %s", path, "; ".join(others))
