"""A model class for lm-evaluation-harness, for every model family."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from data_pipeline.console import progress
from data_pipeline.errors import UserError
from data_pipeline.stored import fingerprint
from data_pipeline.vocabulary.chat import ANSWER_BEGINS
from pretrain.data.layouts import FREE, before_stop
from pretrain.device import default_device
from pretrain.draws import Ints
from pretrain.evaluation.context import Options, Result
from pretrain.model import Model, load_for_inference
from pretrain.objectives.answer_scoring import Request, can_be_greedy, groups
from pretrain.sampling.completion import Completion

ANSWERS_AT_ONCE = 64
WINDOWS_AT_ONCE = 8
# By the kind of task, the metric that asks whether greedy decoding gives the answer.
_GREEDY_METRICS = {"loglikelihood": "acc", "multiple_choice": "exact_match"}
# The harness's own default.
NEW_TOKENS = 256


class _NotDefined(int):
    """This stands for `is_greedy` where a model cannot decode from the left."""


@cache
def _keep_undefined_metrics_undefined() -> None:
    """The harness turns `is_greedy` into an int, and would count this one as wrong.

    Its tasks give NaN for that metric from now on. Other models' results pass unchanged.
    """
    usual = ConfigurableTask.process_results

    def process_results(task: Any, doc: Any, results: Any) -> Any:
        metrics = usual(task, doc, results)
        name = _GREEDY_METRICS.get(task.OUTPUT_TYPE)
        if name in metrics and isinstance(results[0][1], _NotDefined):
            metrics[name] = math.nan
        return metrics

    ConfigurableTask.process_results = process_results


class HarnessModel(TemplateLM):
    """`share_out` is as `Context.map`: every process has all requests, and does a part of them.

    The ids in here are without the row's frame, which the scorers and the writing put on.
    """

    def __init__(
        self,
        model: Model,
        options: Options,
        *,
        loops: int,
        steps: int | None = None,
        share_out: Callable[..., list[Any]],
    ) -> None:
        super().__init__()
        self.model = model
        self._options = options
        # Without a choice of the user's, each request picks its sampler.
        sampler = model.noise.sampler_for_answers(options.sampler, steps)
        is_chosen = options.sampler or steps or options.sampler_settings
        self.settings: dict[str, Any] = {
            "loops": loops,
            "adaptive": options.adaptive,
            "sampler": sampler if is_chosen else None,
            "sampler_settings": options.sampler_settings,
            "steps": steps,
        }
        own = model.sampling(**self.settings).sampler_settings
        # What a result that has written text records of that choice.
        self.sampler_protocol: Result = {"sampler": sampler, "steps": steps} if is_chosen else {}
        if own:
            self.sampler_protocol["sampler_settings"] = own
        self._share_out = share_out
        self._layout = model.config.prompt_layout
        self._edges = {
            model.vocabulary.decode([token]): token
            for token in (self._layout.bos, self._layout.eos)
        }
        self._scorer = model.scorer(
            loops=loops,
            adaptive=options.adaptive,
            draws=options.draws,
            seed=options.seed,
            rows_at_once=options.batch,
        )

    @property
    def tokenizer_name(self) -> str:
        """The harness names its cache of prompts after this."""
        vocabulary = self.model.vocabulary
        return fingerprint([vocabulary.info.fingerprint, vocabulary.chat_template])

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.vocabulary.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if self.model.config.layout != "chat":
            raise UserError("this model takes a chat template only with chat=true in --model_args")
        if add_generation_prompt:
            return self.model.prompt_text(chat_history)
        *earlier, begun = chat_history
        return self.model.prompt_text(earlier) + ANSWER_BEGINS + begun["content"]

    @property
    def eot_token_id(self) -> int:
        return self._layout.eos

    @property
    def prefix_token_id(self) -> int:
        return self._layout.bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """A task may spell out BOS and EOS, as it does for transformers, but not in a chat."""
        if self.model.config.layout == "chat":
            return self.model.chat_template.begun(string)
        ids = []
        for part in re.split(f"({'|'.join(map(re.escape, self._edges))})", string):
            if part in self._edges:
                ids.append(self._edges[part])
            elif part:
                ids += self.model.vocabulary.encode(part).tolist()
        return ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if self.model.config.layout == "chat":
            return self.model.chat_template.scored(context, continuation)
        if self._layout.prompt_end:
            # The layout's own delimiter takes the place of the task's.
            answer = re.sub(r"\A[ \n]", "", continuation)
            return self._prompt(context), self.tok_encode(answer)
        given, answer_ids = super()._encode_pair(context, continuation)
        if continuation.strip() and not answer_ids:
            # The answer has merged into the context's last token, and must not be free.
            whole = self.tok_encode(context + continuation)
            return whole[:-1], whole[-1:]
        return given, answer_ids

    def _prompt(self, text: str) -> list[int]:
        end = self._layout.prompt_end
        return self.tok_encode(text.removesuffix(end) + end)

    def _inside_frame(self, context: list[int]) -> list[int]:
        """A row has one BOS, also where the harness gave one, and something before its answer."""
        opening = self._layout.opening
        if not opening:
            return context or [self.prefix_token_id]
        return context[len(opening) :] if context[: len(opening)] == opening else context

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, int]]:
        pairs = [Request(self._inside_frame(context), answer) for _, context, answer in requests]
        scores = self._by_length("answers", self._scorer.scores, pairs, ANSWERS_AT_ONCE)
        if not can_be_greedy(self.model.noise):
            _keep_undefined_metrics_undefined()
            return [(log_likelihood, _NotDefined()) for log_likelihood, _ in scores]
        return [(log_likelihood, is_greedy) for log_likelihood, is_greedy in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [self._windows(*request.args) for request in requests]
        flat = [window for own in windows for window in own]
        scores = iter(self._by_length("texts", self._scorer.log_likelihoods, flat, WINDOWS_AT_ONCE))
        return [sum((next(scores) for _ in own), 0.0) for own in windows]

    def _windows(self, text: str) -> list[Request]:
        """Return the harness's own windows. The BOS that opens the first is not scored."""
        opening = self._layout.opening
        rolling = get_rolling_token_windows(
            self._layout.opened(self.tok_encode(text)),
            prefix_token=self.prefix_token_id,
            max_seq_len=self._layout.context_window,
            context_len=1,
        )
        windows = [Request(*make_disjoint_window(pair)) for pair in rolling]
        if opening:
            windows[0] = Request([], windows[0].answer[len(opening) :])
        return windows

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        seen: Counter[str] = Counter()
        writings = []
        for text, settings in (request.args for request in requests):
            prompt = self._inside_frame(self._prompt(text))
            request = fingerprint([text, settings])
            writings.append(writing_of(self.model, prompt, settings, repeat=seen[request]))
            seen[request] += 1
        work = partial(write, self.model, seed=self._options.seed, **self.settings)
        batch = self._options.batch or self.model.rows_at_once
        return self._share_out(work, writings, batch=batch, name=["writing", self.settings])

    def _by_length(
        self,
        name: str,
        work: Callable[[list[Request]], Sequence[Any]],
        requests: Sequence[Request],
        batch: int,
    ) -> list[Any]:
        """Do the work in the order of length, so that a batch's rows mostly have one length."""
        lengths = [len(context) + len(answer) for context, answer in requests]
        order = np.argsort(lengths, kind="stable")
        ordered = [requests[number] for number in order]
        results = self._share_out(work, ordered, batch=batch, name=[name, self.settings["loops"]])
        return [results[place] for place in np.argsort(order)]


class DlmLM(HarnessModel):
    """The model of lm-eval's own command. Its arguments are flags of `pretrain eval`."""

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
        if steps:
            model.noise.require_steps(sampler)
        super().__init__(
            model.in_chat if chat else model,
            Options(adaptive=adaptive, draws=draws, seed=seed, batch=batch, sampler=sampler),
            loops=loops or model.config.loops,
            steps=steps,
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


# Settings that we do not have, each with the values at which it does nothing.
_NEUTRAL: dict[str, Sequence[object]] = {
    "num_beams": [1],
    "repetition_penalty": [1],
    "top_k": [0, -1],
    "min_p": [0],
}


class Writing(NamedTuple):
    """At most `room` tokens follow those `given`. `sample_number` names the draws.

    A `temperature` of None asks for the model's likeliest answer.
    """

    given: list[int]
    room: int
    temperature: float | None
    top_p: float
    until: list[str]
    sample_number: int


def writing_of(model: Model, prompt: list[int], asked: dict[str, Any], repeat: int) -> Writing:
    """`repeat` counts the equal requests before this one."""
    settings = dict(normalize_gen_kwargs(asked, NEW_TOKENS))
    layout = model.config.prompt_layout
    # A chat's answer may fill the row, as it does in `sample --chat`.
    window = layout.length if model.config.layout == "chat" else layout.context_window
    new_tokens = settings.pop("max_gen_toks")
    if layout.has_answers:
        # A prompt is one question, which would mean nothing without its start.
        most_given = window - 1
    else:
        most_given = window - new_tokens if new_tokens < window else window // 2
    given = [*layout.opening, *prompt][-max(most_given, 1) :]
    total = min(settings.pop("max_length", len(given) + new_tokens), window)

    do_sample = settings.pop("do_sample")
    temperature = float(settings.pop("temperature", 1.0))
    top_p = float(settings.pop("top_p", None) or 1.0)
    is_sampled = do_sample and temperature > 0
    if not is_sampled or settings.get("top_k") == 1:
        is_sampled = False
        settings.pop("top_k", None)
    until = [stop for stop in settings.pop("until") if stop]
    for key, value in settings.items():
        if value is not None and value not in _NEUTRAL.get(key, []):
            raise UserError(
                f"the task asks for {key} = {value}, which our samplers do not have; take it out "
                "of the task's generation_kwargs"
            )
    return Writing(
        given=layout.opened(given),
        room=max(total - len(given), 0),
        temperature=temperature if is_sampled else None,
        top_p=top_p if is_sampled else 1.0,
        until=until,
        sample_number=int(fingerprint([prompt, repeat if is_sampled else 0])[:12], 16),
    )


def write(
    model: Model, writings: Sequence[Writing], *, sampler: str | None, seed: int, **settings: Any
) -> list[str]:
    """The `settings` are those of a sampling, but for the temperature and top-p of each request."""
    texts = [""] * len(writings)
    for numbers in groups(
        range(len(writings)), key=lambda n: (writings[n].temperature, writings[n].top_p)
    ):
        alike = [writings[number] for number in numbers]
        temperature = alike[0].temperature
        own = sampler or model.noise.answering_sampler
        if own == "greedy" and not sampler and temperature is not None:
            own = "ancestral"
        # `greedy` draws its way to a last argmax, at its own temperature.
        if own != "greedy" and temperature is None:
            temperature = 0.0
        sampling = model.sampling(
            sampler=own, temperature=temperature, top_p=alike[0].top_p, **settings
        )
        rows = np.array([_row(model, writing) for writing in alike])
        indices = [writing.sample_number for writing in alike]
        samples = model.complete(rows, indices, sampling, seed=seed, stops=model.stop_ids)
        for number, writing, sample in zip(numbers, alike, samples, strict=True):
            texts[number] = _text(model, sample.ids[len(writing.given) :][: writing.room], writing)
    return texts


def _row(model: Model, writing: Writing) -> Ints:
    """A model that writes from left to right can stop after the answer."""
    layout = model.config.prompt_layout
    pattern = model.config.network.pattern
    given = writing.given[len(layout.opening) :]
    if not pattern.is_causal:
        is_free = model.config.has_any_length
        return Completion(layout, pattern, given, writing.room, has_any_length=is_free).next_row()
    row = np.full(layout.length, layout.eos)
    row[: len(writing.given) + writing.room] = [*writing.given, *[FREE] * writing.room]
    return row


def _text(model: Model, ids: Sequence[int], writing: Writing) -> str:
    """Return the text up to the first stop. Only a chat's answer keeps its special tokens."""
    if model.config.layout == "chat":
        text = model.chat_template.answer_text(ids)
    else:
        info = model.config.tokenizer
        special = {*model.vocabulary.backend.special.values(), info.unk_id, info.mask_id}
        written = before_stop(ids, model.stop_ids)
        text = model.vocabulary.decode(token for token in written if token not in special)
    return postprocess_generated_text(text, stop=writing.until, think_end_token=None)
