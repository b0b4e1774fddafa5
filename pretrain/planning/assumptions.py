"""What a price assumes about hardware that it has not measured. Commands read the defaults."""

import math
from dataclasses import dataclass

from data_pipeline.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The defaults are an H100 with one 200 Gb/s link."""

    peak_flops: float = 989e12
    utilisation: float = 0.4
    gpu_bytes: float = 80e9
    bytes_per_second: float = 25e9

    def __post_init__(self) -> None:
        if not (0 < self.utilisation <= 1 and 0 < self.peak_flops < math.inf):
            raise UserError("--utilisation must lie in (0, 1], and --peak-flops above 0")

    @property
    def flops_per_gpu_hour(self) -> float:
        return 3600 * self.utilisation * self.peak_flops
