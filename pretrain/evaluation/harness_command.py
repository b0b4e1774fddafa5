"""The model that lm-eval's own command knows: `lm_eval --model dlm --model_args pretrained=RUN`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from pretrain.device import default_device, tokens_at_once
from pretrain.evaluation.context import Options
from pretrain.evaluation.harness_model import HarnessModel
from pretrain.model import load_for_inference


class DlmLM(HarnessModel):
    """The arguments are the flags of `pretrain eval`, and those that lm-eval gives every model."""

    def __init__(
        self,
        pretrained: str,
        *,
        loops: int | None = None,
        adaptive: float | None = None,
        draws: int | None = None,
        seed: int = 0,
        dtype: str | None = None,
        batch: int | None = None,
        sampler: str | None = None,
        steps: int | None = None,
        chat: bool = False,
        device: str | None = None,
        trust_remote_code: bool = False,
        batch_size: object = None,
        max_batch_size: object = None,
    ) -> None:
        """`batch_size` is not used: lm-eval's default of 1 would run each draw by itself."""
        # lm-eval's default device is cuda:0, on any machine.
        if device is None or (device == "cuda:0" and not torch.cuda.is_available()):
            device = default_device().type
        model = load_for_inference(
            str(pretrained), torch.device(device), dtype, trust_code=trust_remote_code
        )
        if model.config.layout == "fixed":
            raise UserError(f"{pretrained} is not a model of text")
        model = model.in_chat if chat else model
        loops = loops or model.config.loops
        model.sampling(loops=loops, adaptive=adaptive, sampler=sampler, steps=steps)
        if steps:
            model.noise.require_steps(sampler)
        super().__init__(
            model,
            Options(adaptive=adaptive, draws=draws, seed=seed, batch=batch, sampler=sampler),
            loops=loops,
            steps=steps,
            rows_at_once=batch or max(1, tokens_at_once(model.device) // model.config.length),
            share_out=_in_batches,
        )


def _in_batches(
    work: Callable[[list[Any]], Sequence[Any]], items: Sequence[Any], *, batch: int, name: object
) -> list[Any]:
    results: list[Any] = []
    with progress("request", len(items), transient=True) as show:
        for start in range(0, len(items), batch):
            results += work(list(items[start : start + batch]))
            show(len(results), "")
    return results
