"""From the settings of transformers' `generate` to those of our samplers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from data_pipeline.errors import UserError
from pretrain.noise.interface import NoiseKind
from pretrain.sampling.process import Sampling

# Settings of transformers' `generate` that change nothing here, and some that must be 1.
_IDLE = ("use_cache", "bos_token_id", "token_type_ids", "transformers_version", "synced_gpus")
_AT_ONE = ("num_beams", "repetition_penalty")


@contextmanager
def as_value_errors() -> Iterator[None]:
    """transformers' users expect a ValueError for a wrong argument."""
    try:
        yield
    except UserError as error:
        raise ValueError(str(error)) from None


@dataclass(frozen=True)
class Decoding:
    """The settings of transformers' `generate` that a diffusion model has.

    Without a length, the new tokens fill the model's row. `do_sample=False` takes the likeliest
    tokens, though still in a random order. For the sampler `top-k`, `top_k` counts positions.
    """

    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = True
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = 0
    num_return_sequences: int = 1
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Decoding":
        """Read the keywords, over those of any `generation_config` among them."""
        settings = {key: value for key, value in settings.items() if value is not None}
        if "generation_config" in settings:
            settings = settings.pop("generation_config").to_diff_dict() | settings
        known = {field.name for field in fields(cls)}
        for key, value in settings.items():
            is_idle = key in _IDLE or key.startswith("_") or (key in _AT_ONE and value == 1)
            if key not in known and value and not is_idle:
                raise ValueError(f"a diffusion model's generate has no {key}")
        return cls(**{key: settings[key] for key in known & settings.keys()})

    def new_tokens(self, prompt_width: int) -> int | None:
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens
        if self.max_length < prompt_width:
            raise ValueError(f"max_length is under the {prompt_width} tokens of the input")
        return self.max_length - prompt_width

    def sampling(
        self,
        noise: NoiseKind,
        sampler: str | None,
        sampler_settings: dict[str, Any] | None,
        *,
        steps: int,
        loops: int,
    ) -> Sampling:
        if self.top_k < 0:
            raise ValueError("top_k must be at least 0")
        return noise.sampling(
            steps,
            trained_loops=loops,
            sampler=sampler,
            sampler_settings=sampler_settings,
            temperature=self.temperature if self.do_sample else 0.0,
            top_p=self.top_p,
            top_k=(self.top_k or None) if sampler == "top-k" else None,
        )

    def ended(self, new: Tensor, usual_pad: int) -> Tensor:
        """With `eos_token_id`, each row ends at its first one, and is padded to the longest."""
        if self.eos_token_id is None:
            return new
        is_end = torch.isin(new, torch.as_tensor(self.eos_token_id, device=new.device))
        is_after = is_end.cumsum(1) - is_end.long() > 0
        pad = usual_pad if self.pad_token_id is None else self.pad_token_id
        return new.masked_fill(is_after, pad)[:, ~is_after.all(0)]


@dataclass
class TruncatedHead:
    """A head with transformers' `top_k`, which keeps the likeliest tokens of the vocabulary."""

    project: Callable[[Tensor], Tensor]
    weight: Tensor
    mask_id: int | None
    top_k: int

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden)
        if not 0 < self.top_k < logits.shape[1]:
            return logits
        return logits.masked_fill(logits < logits.topk(self.top_k).values[:, -1:], -torch.inf)
