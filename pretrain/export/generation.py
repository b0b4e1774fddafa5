"""Our samplers behind the `generate` of transformers, with its settings, stops and streamers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import StoppingCriteriaList, StopStringCriteria

from data_pipeline.errors import UserError
from pretrain.data.layouts import Chat
from pretrain.draws import Draws
from pretrain.export.base_model import DlmModel, given_positions, random_seed
from pretrain.export.framing import layout_of, rows_to_fill
from pretrain.noise.interface import NoiseKind
from pretrain.sampling.process import Process, Sampling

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
    """The settings of `generate` that our samplers have.

    Without a length, the new tokens fill the model's row. `do_sample=False` takes the likeliest
    tokens, though still in the sampler's order. For the sampler `top-k`, `top_k` counts positions.
    A model of prompts gets the newline after a prompt that lacks one, if `add_newline` is set.
    """

    sampler: str | None = None
    sampler_settings: dict[str, Any] | None = None
    steps: int | None = None
    loops: int | None = None
    seed: int | None = None
    add_newline: bool = True
    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = True
    temperature: float | None = None
    top_p: float = 1.0
    top_k: int = 0
    num_return_sequences: int = 1
    eos_token_id: int | Sequence[int] | None = None
    pad_token_id: int | None = None
    stop_strings: str | Sequence[str] | None = None
    stopping_criteria: Sequence[Any] = ()
    tokenizer: Any = None
    streamer: Any = None
    # The names of the settings that our samplers do not have.
    lacking: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, settings: dict[str, Any], defaults: Any) -> "Decoding":
        """Read the keywords, over any `generation_config` among them, over the model's own."""
        settings = {key: value for key, value in settings.items() if value is not None}
        chosen = settings.pop("generation_config", defaults)
        settings = defaults.to_diff_dict() | chosen.to_diff_dict() | settings
        known = {each.name for each in fields(cls)}

        def is_idle(key: str, value: Any) -> bool:
            if key in _IDLE or key.startswith("_"):
                return True
            return not torch.is_tensor(value) and (not value or (key in _AT_ONE and value == 1))

        lacking = [key for key in settings.keys() - known if not is_idle(key, settings[key])]
        return cls(**{key: settings[key] for key in known & settings.keys()}, lacking=lacking)

    def new_tokens(self, prompt_width: int) -> int | None:
        if self.max_new_tokens is not None or self.max_length is None:
            return self.max_new_tokens
        if self.max_length < prompt_width:
            raise ValueError(f"max_length is under the {prompt_width} tokens of the input")
        return self.max_length - prompt_width

    def sampling(self, noise: NoiseKind, *, steps: int, loops: int) -> Sampling:
        if self.top_k < 0:
            raise ValueError("top_k must be at least 0")
        return noise.sampling(
            steps,
            trained_loops=loops,
            sampler=self.sampler,
            sampler_settings=self.sampler_settings,
            temperature=self.temperature if self.do_sample else 0.0,
            top_p=self.top_p,
            top_k=(self.top_k or None) if self.sampler == "top-k" else None,
        )


class _AllEnded(Exception):
    pass


class _Output:
    """The result, as it grows by a token for each row. A row that has ended gets padding."""

    def __init__(self, decoding: Decoding, prompts: Tensor, usual_pad: int) -> None:
        self.ids = prompts
        self._prompt_width = prompts.shape[1]
        self._has_ended = torch.zeros(len(prompts), dtype=torch.bool, device=prompts.device)
        self._stops = prompts.new_tensor(
            np.ravel([] if decoding.eos_token_id is None else decoding.eos_token_id)
        )
        self._pad = usual_pad if decoding.pad_token_id is None else decoding.pad_token_id
        self._criteria = StoppingCriteriaList(decoding.stopping_criteria)
        if decoding.stop_strings:
            if decoding.tokenizer is None:
                raise ValueError("stop_strings needs the model's tokenizer; pass tokenizer=...")
            self._criteria.append(StopStringCriteria(decoding.tokenizer, decoding.stop_strings))
        self._streamer = decoding.streamer
        if self._streamer is not None:
            self._streamer.put(prompts.cpu())

    def extend(self, new: Tensor) -> None:
        """`new` [B, N] has all the new tokens so far."""
        for tokens in new.T[self.ids.shape[1] - self._prompt_width :]:
            tokens = tokens.masked_fill(self._has_ended, self._pad)
            self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)
            if self._streamer is not None:
                self._streamer.put(tokens.cpu())
            self._has_ended |= torch.isin(tokens, self._stops) | self._criteria(self.ids, None)
            if self._has_ended.all():
                raise _AllEnded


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


@torch.no_grad()
@as_value_errors()
def sampled(
    model: DlmModel, input_ids: Tensor, attention_mask: Tensor | None, decoding: Decoding
) -> Tensor:
    """Return `input_ids` with each mask token filled in, and then the new tokens."""
    if decoding.lacking:
        raise ValueError(f"a diffusion model's generate has no {min(decoding.lacking)}")
    config = model.config
    network = model.network.config
    copies = decoding.num_return_sequences
    given = given_positions(input_ids, attention_mask).repeat_interleave(copies, dim=0)
    input_ids = input_ids.repeat_interleave(copies, dim=0)
    rows, width = input_ids.shape
    seed = random_seed() if decoding.seed is None else decoding.seed
    draws = Draws(seed, step=0, rows=np.arange(rows), batch_size=rows)
    is_chat = config.layout == "chat" or (config.layout == "packed" and model.is_chat(input_ids))
    layout = Chat(**config.row_layout) if is_chat else layout_of(config)
    stops = config.stop_token_ids if layout.has_end or config.has_any_length else []
    ends_early = is_chat or config.has_any_length or network.pattern.kind != "full"
    if stops and ends_early and decoding.eos_token_id is None:
        decoding = replace(decoding, eos_token_id=stops)
    new = decoding.new_tokens(width)
    partial_rows, places = rows_to_fill(
        config, layout, input_ids, given, new, draws, add_newline=decoding.add_newline, stops=stops
    )
    steps = network.length if decoding.steps is None else decoding.steps
    if decoding.steps and network.pattern.kind != "full":
        # Our samplers share their steps out over the whole row, and these are for the new tokens.
        steps = min(steps * network.length // max(places.shape[1] - width, 1), 2**20)
    sampling = decoding.sampling(model.noise, steps=steps, loops=model.loop_count(decoding.loops))
    head = TruncatedHead(
        model.logits_of,
        weight=model.network.output.weight,
        mask_id=network.mask_id,
        top_k=0 if decoding.sampler == "top-k" else decoding.top_k,
    )
    is_gap = given & (input_ids == config.mask_token_id)
    keeps_tokens = model.noise.sampler(sampling.sampler).has_one_path
    output = _Output(decoding, input_ids, config.pad_token_id)

    def at_places(values: Tensor, past_the_end: int) -> Tensor:
        return F.pad(values, (0, 1), value=past_the_end).gather(1, places)

    def pass_on(_: object) -> None:
        """Pass on the columns up to the first in which any row's token may still change."""
        ids = at_places(process.ids, config.pad_token_id)
        may_change = process.tensor(process.open if keeps_tokens else process.free)
        is_open = at_places(may_change, False) | (ids == config.mask_token_id)
        output.extend(ids[:, width:][:, is_open[:, width:].any(0).cumsum(0) == 0])

    # A row that has ended would leave its gaps open, and a network of whole rows ends all at once.
    is_in_order = network.pattern.kind != "full" and not is_gap.any()
    with model.across_turns(input_ids), suppress(_AllEnded):
        watch = pass_on if is_in_order else None
        process = Process(model.network, partial_rows, draws, sampling, head=head, watch=watch)
        model.noise.fill(process)
        filled = at_places(process.ids, config.pad_token_id)
        output.ids[:, :width] = torch.where(is_gap, filled[:, :width], input_ids)
        output.extend(filled[:, width:])
    if decoding.streamer is not None:
        decoding.streamer.end()
    return output.ids
