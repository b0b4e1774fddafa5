"""How fast a run goes, and when it should end."""

import time
from typing import Any

import torch

from data_pipeline.console import duration
from pretrain.device import peak_flops
from pretrain.formats.checkpoint import Ledger
from pretrain.planning.plan import Plan
from pretrain.ranks import Ranks


class Pace:
    """Rates are those of the steps alone. The time left allows for validations and saves too."""

    def __init__(self, plan: Plan, ledger: Ledger, ranks: Ranks, precision: str) -> None:
        self._plan = plan
        self._logged = ledger.model_copy()
        self._peak = None
        if ranks.device.type == "cuda" and precision != "float32":
            peak = peak_flops(torch.cuda.get_device_name())
            self._peak = None if peak is None else peak * ranks.world
        # The clock and the FLOPs after this job's first step, which also compiles.
        self._start: tuple[float, int] | None = None
        self._figures: dict[str, Any] = {}

    def after_step(self, ledger: Ledger) -> None:
        self._start = self._start or (time.monotonic(), ledger.flops)

    def figures(self, now: Ledger) -> dict[str, Any]:
        """For a line of metrics, since the line before."""
        then = self._logged
        seconds = now.seconds - then.seconds
        tokens = self._plan.tokens(now.step) - self._plan.tokens(then.step)
        figures = {"tokens_per_second": tokens / seconds, "time": time.time()}
        if self._peak is not None:
            figures["mfu"] = (now.executed_flops - then.executed_flops) / seconds / self._peak
        if self._start is not None and now.flops > self._start[1]:
            clock, flops = self._start
            rate = (now.flops - flops) / (time.monotonic() - clock)
            figures["seconds_left"] = (self._plan.last.flops - now.flops) / rate
        self._logged = now.model_copy()
        self._figures = figures
        return figures

    def note(self, record: dict[str, Any]) -> str:
        """For the progress line."""
        parts = ["loss {loss:.3f}  lr {lr:.1e}  grad norm {grad_norm:.3g}".format(**record)]
        if "tokens_per_second" in self._figures:
            parts.append(f"{self._figures['tokens_per_second']:,.0f} tokens/s")
        if "mfu" in self._figures:
            parts.append(f"MFU {self._figures['mfu']:.1%}")
        if "seconds_left" in self._figures:
            parts.append(f"{duration(self._figures['seconds_left'])} left")
        return "  ".join(parts)
