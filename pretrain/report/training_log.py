"""The little that a report keeps of a run's metrics, which may have millions of lines."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pretrain.sampling.prompts import is_collapsed


class Validation(NamedTuple):
    flops: float
    nll_by_loops: dict[str, float]


@dataclass
class TrainingLog:
    """`step` and `flops` are the last line's. `collapsed` is the last collapse alarm's word."""

    validations: list[Validation] = field(default_factory=list)
    step: int = 0
    flops: int = 0
    collapsed: bool = False


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_log(lines: Iterable[dict[str, Any]]) -> TrainingLog:
    log = TrainingLog()
    for line in lines:
        if is_number(line.get("sample_entropy")) and is_number(line.get("data_entropy")):
            log.collapsed = is_collapsed(line["sample_entropy"], line["data_entropy"])
        if not is_number(line.get("flops")):
            continue
        log.flops = line["flops"]
        if is_number(line.get("step")):
            log.step = line["step"]
        if isinstance(table := line.get("val_nll_by_loops"), dict):
            nlls = {loops: nll for loops, nll in table.items() if is_number(nll)}
            log.validations.append(Validation(float(line["flops"]), nlls))
    return log
