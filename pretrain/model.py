"""A trained model: saved as safetensors and JSON, loaded without DeepSpeed or pickle."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import conversation_of
from data_pipeline.vocabulary.chat import ChatTemplate
from data_pipeline.vocabulary.loading import ADDED_SPELLINGS, Vocabulary, load_vocabulary
from pretrain.data.layouts import ABSENT, FREE, Chat
from pretrain.device import default_device, inference_dtype, tokens_at_once
from pretrain.draws import Draws, Ints
from pretrain.flops import Accountant
from pretrain.formats.model_folder import (
    ModelConfig,
    check_tokenizer_files,
    find_model,
    stored_weights,
)
from pretrain.formats.run_folder import RunFolder
from pretrain.network.foreign_trial import trust_modules
from pretrain.network.inputs import Inputs
from pretrain.network.loop import AdaptiveStop
from pretrain.network.transformer import LoopedTransformer, frozen_network
from pretrain.noise import schedule
from pretrain.noise.interface import NoiseKind
from pretrain.objectives.answer_scoring import DRAWS, CausalScorer, DiffusionScorer, Request
from pretrain.objectives.interface import Denoiser, Objective
from pretrain.objectives.stand_ins import objective_of_model
from pretrain.sampling.completion import Completion, given_in
from pretrain.sampling.limits import MOST_SAMPLES, check_sample_count
from pretrain.sampling.process import PartialRows, Process, Sampling
from pretrain.sampling.prompts import Prompt, checked_ids, listed_prompts, row_for, token_entropy

logger = logging.getLogger(__name__)

SAMPLED_TOKENS_AT_ONCE = 2**14
_MASK = ADDED_SPELLINGS["mask"]


@dataclass(frozen=True)
class Sample:
    """`ids` is the whole row. `text` leaves out its frame and filler, and in a chat is the answer.

    `entropy` is that of the row's own token frequencies, in nats. The rest is what it cost.
    """

    text: str
    ids: list[int]
    entropy: float
    precision: str
    network_calls: int
    mean_loops: float
    layer_executions: int
    flops: int
    seconds: float
    network_precision: str = "float32"


@dataclass(frozen=True)
class Model:
    config: ModelConfig
    network: LoopedTransformer
    folder: Path
    trust_code: bool = False

    @cached_property
    def vocabulary(self) -> Vocabulary:
        vocabulary = load_vocabulary(self.folder)
        if vocabulary.info.fingerprint != self.config.tokenizer.fingerprint:
            raise UserError(f"the tokenizer in {self.folder} is not the model's; restore it")
        return vocabulary

    @cached_property
    def objective(self) -> Objective:
        return objective_of_model(self.config, trust_code=self.trust_code)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.vocabulary)

    @cached_property
    def in_chat(self) -> "Model":
        """The same weights, whose rows hold conversations."""
        if self.config.layout == "chat":
            return self
        if self.config.layout != "packed":
            raise UserError(f"a model of {self.config.layout} rows cannot hold a conversation")
        config = self.config.model_copy(update={"layout": "chat", "is_framed": True})
        # An EOS that closes a turn must not hide the question from its answer.
        network = copy(self.network)
        network.config = replace(network.config, document_edge=None)
        config = config.model_copy(update={"network": network.config})
        return replace(self, config=config, network=network)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer. The first is the EOS."""
        if self.config.layout == "chat":
            return self.chat_template.stop_ids
        return self.vocabulary.stop_ids

    def prompt_text(self, prompt: Prompt) -> str:
        """For a model of conversations, a text is the user's first turn."""
        if isinstance(prompt, str) and self.config.layout != "chat":
            return prompt
        if not prompt:
            raise UserError("this model answers in a conversation; begin one with --prompt")
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        try:
            return self.chat_template.prompt(conversation_of(turns))
        except ValueError as error:
            raise UserError(f"cannot use the conversation: {error}") from None

    @property
    def noise(self) -> NoiseKind:
        return self.objective.noise_kind

    @property
    def device(self) -> torch.device:
        return self.network.embedding.weight.device

    @property
    def rows_at_once(self) -> int:
        """The rows that keep the device busy, in a pass without a gradient."""
        return max(1, tokens_at_once(self.device) // self.config.length)

    @property
    def network_precision(self) -> str:
        """The type of the matmuls. Losses are float32 whatever it is."""
        return str(self.network.embedding.weight.dtype).removeprefix("torch.")

    def sampling(self, **given: Any) -> Sampling:
        config = self.config
        return self.noise.sampling(
            config.length, trained_loops=config.loops, pattern=config.network.pattern.kind, **given
        )

    def generate(
        self,
        count: int = 1,
        *,
        prompt: Prompt | Sequence[Prompt] = "",
        infill: str = "",
        max_new_tokens: int | None = None,
        seed: int = 0,
        watch: Callable[[str], None] | None = None,
        progress: Callable[[int, str], None] | None = None,
        **settings: Any,
    ) -> list[Sample]:
        """Draw `count` samples for each prompt, followed by `infill` with its <gap:N> filled.

        Without `max_new_tokens`, a sample fills the model's row. The settings are the flags of
        `pretrain sample`: sampler, steps, loops, adaptive, temperature, top_p, top_k, precision,
        and a dictionary of sampler_settings. `watch` is shown a text as it takes shape, and
        `progress` is told the number of finished samples, with a note.
        """
        if not isinstance(count, Integral):
            raise UserError("the first argument is the count of samples; pass a text as prompt=...")
        prompts = listed_prompts(prompt)
        texts = sum(isinstance(each, str) for each in prompts)
        if self.config.layout != "chat" and 0 < texts < len(prompts):
            raise UserError("give this model texts to continue or conversations, and not both")
        model = self.in_chat if texts < len(prompts) else self
        config = model.config
        sampling = model.sampling(**settings)
        if not (count >= 1 and 0 <= seed < 2**63):
            raise UserError(f"count must be at least 1 and seed at least 0, not {count} and {seed}")
        total = count * len(prompts)
        check_sample_count(total, max(config.length, max_new_tokens or 0))
        open_rows = np.array([model.row_for(each, infill) for each in prompts])
        stops = model._sample_stops
        at_once = max(1, SAMPLED_TOKENS_AT_ONCE // config.length)
        samples: list[Sample] = []
        updates = 0

        def show(x: Ints) -> None:
            nonlocal updates
            updates += 1
            if watch is not None:
                watch(model._text(x[0], first_new=int((rows[0] == FREE).argmax())))
            if progress is not None:
                progress(len(samples), f"step {updates:,}, on a batch of {len(x):,}")

        fill = partial(model.complete, sampling=sampling, seed=seed, watch=show, stops=stops)
        for first in range(0, total, at_once):
            indices = np.arange(first, min(first + at_once, total))
            updates = 0
            rows = open_rows[indices // count]
            if max_new_tokens is None and (config.row_layout.has_end or not stops):
                samples += fill(rows, indices.tolist())
            else:
                samples += model._completed(rows, indices, fill, max_new_tokens)
        return samples

    @property
    def _sample_stops(self) -> tuple[int, ...]:
        """Our packed rows go on into the next document. An imported model stops as its source."""
        config = self.config
        is_foreign = config.has_any_length or (config.network.causal and config.imported_from)
        return self.stop_ids if config.prompt_layout.has_end or is_foreign else ()

    def row_for(self, prompt: Prompt, infill: str) -> Ints:
        if infill and self.config.network.pattern.kind != "full":
            raise UserError(
                "an autoregressive or a block model cannot see the text after a gap; use --prompt"
            )
        text = self.prompt_text(prompt)
        return row_for(self.vocabulary, self.config.prompt_layout, text, infill)

    def completion(self, row: Ints, max_new_tokens: int) -> Completion:
        layout = self.config.prompt_layout
        pattern = self.config.network.pattern
        if self.config.layout == "fixed":
            raise UserError("this model fills a grid, so it has no new tokens to limit")
        if max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        given = given_in(row, layout)
        room = layout.room - len(given)
        if pattern.kind == "full" and max_new_tokens > room:
            raise UserError(
                f"the model's row has room for {room} new tokens; only a block model or an "
                "autoregressive one goes on past it"
            )
        return Completion(
            layout,
            pattern,
            given,
            most_new=max_new_tokens,
            stops=self._sample_stops,
            has_any_length=self.config.has_any_length,
        )

    def _completed(
        self, rows: Ints, indices: Ints, fill: Callable[..., list[Sample]], most_new: int | None
    ) -> list[Sample]:
        """Each later row of a sample takes the draws of an index that no sample has."""
        layout = self.config.prompt_layout
        limits = [layout.room - len(given_in(row, layout)) for row in rows]
        if most_new is not None:
            limits = [most_new] * len(rows)
        completions = list(map(self.completion, rows, limits))
        parts: list[list[Sample]] = [[] for _ in rows]
        while due := [number for number, each in enumerate(completions) if not each.is_done]:
            next_rows = np.array([completions[number].next_row() for number in due])
            own_indices = indices[due] + MOST_SAMPLES * len(parts[due[0]])
            for number, part in zip(due, fill(next_rows, own_indices.tolist()), strict=True):
                completions[number].take(part.ids)
                parts[number].append(part)
        return list(map(self.joined, parts, completions))

    def joined(self, parts: Sequence[Sample], completion: Completion) -> Sample:
        """Return the completion as a sample, at the cost of all the parts."""
        costs = ("network_calls", "layer_executions", "flops", "seconds")
        spent: dict[str, Any] = {key: sum(getattr(part, key) for part in parts) for key in costs}
        row = np.array(completion.ids)
        text = self._text(row, first_new=len(completion.given))
        return replace(parts[0], text=text, ids=completion.ids, entropy=token_entropy(row), **spent)

    def complete(
        self,
        rows: Ints,
        indices: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Callable[[Ints], None] | None = None,
        stops: Sequence[int] | None = None,
    ) -> list[Sample]:
        """Fill the FREE positions of rows [B, L]. Row i is sample number `indices[i]`."""
        widths = (rows != ABSENT).sum(1)
        if widths.min() < widths.max():
            # A row's sample and cost must not depend on the others' lengths.
            alone = partial(self.complete, sampling=sampling, seed=seed, watch=watch, stops=stops)
            return [alone(row[None], [index])[0] for row, index in zip(rows, indices, strict=True)]
        start = time.perf_counter()
        process = self.process(rows, indices, sampling, seed=seed, watch=watch, stops=stops)
        self.noise.fill(process)
        seconds_a_row = (time.perf_counter() - start) / len(rows)
        return [self.sample_of(process, row, seconds_a_row) for row in range(len(rows))]

    def process(
        self,
        rows: Ints,
        indices: Sequence[int],
        sampling: Sampling,
        seed: int,
        watch: Callable[[Ints], None] | None = None,
        stops: Sequence[int] | None = None,
    ) -> Process:
        """By default, only the rows of a layout that has an end stop early."""
        config = self.config
        layout = config.prompt_layout
        if stops is None:
            stops = self.stop_ids if layout.has_end else ()
        draws = Draws(seed, step=0, rows=np.array(indices), batch_size=len(rows))
        return Process(
            self.network,
            PartialRows.of(
                rows, draws, row_lengths=config.row_lengths, eos=layout.eos, stops=stops
            ),
            draws,
            sampling,
            watch=watch,
        )

    def flops_of(self, process: Process, row: int) -> int:
        """Return what the row has cost so far."""
        accountant = Accountant(self.config.network)
        a_call = accountant.forward(loops=0)
        a_loop = accountant.forward(loops=1) - a_call
        return int(process.positions[row]) * a_call + int(process.position_loops[row]) * a_loop

    def sample_of(self, process: Process, row: int, seconds: float) -> Sample:
        network = self.config.network
        ids = process.x[row]
        calls = int(process.calls[row])
        loops = int(process.loops[row])
        return Sample(
            text=self._text(ids, first_new=int(process.free[row].argmax())),
            ids=ids.tolist(),
            entropy=token_entropy(ids),
            precision=process.settings.precision,
            network_calls=calls,
            mean_loops=loops / max(calls, 1),
            layer_executions=calls * network.executions(loops=0) + loops * network.loop_layers,
            flops=self.flops_of(process, row),
            seconds=seconds,
            network_precision=self.network_precision,
        )

    def _text(self, ids: Ints, first_new: int) -> str:
        if self.config.layout != "chat":
            return self.vocabulary.decode(self.config.prompt_layout.text_of(ids.tolist()))
        return self.chat_template.answer_text(ids[first_new:].tolist())

    def scorer(
        self,
        *,
        loops: int,
        adaptive: float | None = None,
        draws: int | None = None,
        seed: int = 0,
        rows_at_once: int | None = None,
    ) -> CausalScorer | DiffusionScorer:
        layout = self.config.prompt_layout
        stop = None if adaptive is None else AdaptiveStop(adaptive)
        denoiser = Denoiser(self.network, loops, stop)
        if self.config.network.causal:
            return CausalScorer(denoiser, layout, rows_at_once=rows_at_once)
        if isinstance(layout, Chat):
            layout = replace(layout, closing=self.chat_template.closing)
        return DiffusionScorer(
            self.objective,
            denoiser,
            layout,
            self.config.tokenizer,
            draws=draws or DRAWS,
            seed=seed,
            rows_at_once=rows_at_once,
            has_any_length=self.config.has_any_length,
        )

    def nll(
        self,
        text: str | Sequence[str],
        *,
        prompt: Prompt = "",
        loops: int | None = None,
        draws: int = DRAWS,
        seed: int = 0,
    ) -> float | list[float]:
        """Return the nats a token of a text, or of each of several, after the prompt.

        It is exact for a causal model, and otherwise the mean of `draws` draws of the bound.
        """
        if not isinstance(prompt, str) and self.config.layout != "chat":
            return self.in_chat.nll(text, prompt=prompt, loops=loops, draws=draws, seed=seed)
        layout = self.config.prompt_layout
        if self.config.layout == "fixed":
            raise UserError("this model fills a grid, and has no likelihood of a text")
        if layout.has_answers and not prompt:
            raise UserError("this model has learned only answers, so it needs a prompt")
        if draws < 1 or seed < 0:
            raise UserError(f"draws must be at least 1 and seed at least 0, not {draws} and {seed}")
        asked = self.prompt_text(prompt)
        context = self.vocabulary.encode(asked + layout.prompt_end).tolist()
        if not (context or layout.opening):
            context = [layout.bos]
        texts = [text] if isinstance(text, str) or not isinstance(text, Iterable) else list(text)
        if not all(isinstance(each, str) for each in texts):
            raise UserError(
                "nll takes a text or a list of texts; pass a conversation as prompt=..."
            )
        requests = [Request(context, self.vocabulary.encode(each).tolist()) for each in texts]
        if not all(request.answer for request in requests):
            raise UserError("a text without tokens has no NLL")
        if self.config.layout == "chat":
            requests = [Request(*self.chat_template.scored(asked, each)) for each in texts]
        scorer = self.scorer(loops=self.sampling(loops=loops).loops, draws=draws, seed=seed)
        totals = zip(scorer.log_likelihoods(requests), requests, strict=True)
        nlls = [-total / len(request.answer) for total, request in totals]
        return nlls[0] if isinstance(text, str) else nlls

    def encode(self, text: str) -> list[int]:
        """Encode a text inside the frame of a training row. `<|mask|>` is the mask."""
        layout = self.config.prompt_layout
        first, *others = (self.vocabulary.encode(part).tolist() for part in text.split(_MASK))
        ids = [*layout.opening, *first]
        for part in others:
            ids += [self.config.tokenizer.mask, *part]
        is_closed = layout.has_closing_eos and self.config.network.pattern.kind == "full"
        return [*ids, layout.eos] if is_closed else ids

    @torch.no_grad()
    def logits(
        self,
        ids: str | Tensor | Ints | Sequence[Any],
        *,
        loops: int | None = None,
        t: float | None = None,
    ) -> Tensor:
        """Return float32 logits [..., L, V] for ids [L] or [B, L], or for a text's `encode`.

        A causal model's are of the next token. A diffusion model's are of the position's own, at
        the time `t`, which for masked noise is by default each row's share of masks.
        """
        network = self.config.network
        x = checked_ids(self.encode(ids) if isinstance(ids, str) else ids, network).to(self.device)
        rows = x.view(-1, x.shape[-1])
        sigma = None
        if network.time_conditioning:
            is_mask = rows.cpu().numpy() == self.config.tokenizer.mask_id
            times = self.noise.implied_time(is_mask.mean(1)) if t is None else np.full(len(rows), t)
            if times is None or not 0 <= times[0] <= 1:
                raise UserError("this model is told how noisy its input is; pass a t from 0 to 1")
            sigma = torch.from_numpy(schedule.sigma(times)).to(self.device)
        loops = self.sampling(loops=loops).loops
        # A block's first token is predicted from the clean row, as in sampling.
        clean = None if network.causal else rows
        hidden = self.network(Inputs(rows, sigma=sigma, clean=clean), loops=loops)
        return self.network.output.logits(hidden).view(*x.shape, -1)


def load(
    run: str | Path,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    *,
    trust_code: bool = False,
) -> Model:
    """Load the averaged weights of a run, a milestone, a checkpoint or an imported model.

    A run that has overfit gives its best ones. Only with `trust_code` is a plug-in that the model
    names imported.
    """
    folder, config = find_model(run)
    if config.best and folder != Path(run):
        logger.info(
            "%s has overfit, so these are its best weights, of step %s; %s has its last",
            run,
            f"{config.best.step:,}",
            RunFolder(Path(run)).model,
        )
    check_tokenizer_files(folder, config)
    device = torch.device(device or default_device())
    if config.needed_code and not trust_code:
        raise UserError(
            f"{run} needs {' and '.join(config.needed_code)}; if you trust that package and it is "
            "installed, pass --trust-code to sample, eval or export"
        )
    trust_modules(config.network, name=str(run))
    network = frozen_network(config.network, device, dtype)
    network.load_weights(stored_weights(folder, config))
    if trust_code:
        objective_of_model(config, trust_code=True)
    return Model(config, network, folder, trust_code)


def load_for_inference(
    run: str | Path, device: torch.device, dtype: str | None, *, trust_code: bool = False
) -> Model:
    """Load a model in the named type, or else the device's fast one.

    An imported model is never rounded below its own file: bf16 raises GPT-2's perplexity by 1%.
    """
    config = find_model(run)[1]
    if dtype is None and config.imported_from and config.imported_dtype != "bfloat16":
        dtype = "float32"
    return load(run, device, inference_dtype(device, dtype), trust_code=trust_code)
