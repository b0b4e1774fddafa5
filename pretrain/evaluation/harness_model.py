"""A model class for lm-evaluation-harness, for every model family."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from data_pipeline.vocabulary.chat import ANSWER_BEGINS
from pretrain.evaluation.context import Options
from pretrain.evaluation.harness_writing import write, writing_of
from pretrain.model import Model
from pretrain.objectives.answer_scoring import Request, can_be_greedy

ANSWERS_AT_ONCE = 64
WINDOWS_AT_ONCE = 8
# By the kind of task, the metric that asks whether greedy decoding gives the answer.
_GREEDY_METRICS = {"loglikelihood": "acc", "multiple_choice": "exact_match"}


class _NotDefined(int):
    """In place of `is_greedy`, from a model that cannot decode from the left."""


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
        rows_at_once: int,
        share_out: Callable[..., list[Any]],
    ) -> None:
        super().__init__()
        self._model = model
        self._options = options
        self._loops = loops
        self._steps = steps
        self._rows_at_once = rows_at_once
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
        vocabulary = self._model.vocabulary
        return fingerprint([vocabulary.info.fingerprint, vocabulary.chat_template])

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.vocabulary.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        if self._model.config.layout != "chat":
            raise UserError("this model takes a chat template only with chat=true in --model_args")
        if add_generation_prompt:
            return self._model.prompt_text(chat_history)
        *earlier, begun = chat_history
        return self._model.prompt_text(earlier) + ANSWER_BEGINS + begun["content"]

    @property
    def eot_token_id(self) -> int:
        return self._layout.eos

    @property
    def prefix_token_id(self) -> int:
        return self._layout.bos

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """A task may spell out BOS and EOS, as it does for transformers, but not in a chat."""
        if self._model.config.layout == "chat":
            return self._model.chat_template.begun(string)
        ids = []
        for part in re.split(f"({'|'.join(map(re.escape, self._edges))})", string):
            if part in self._edges:
                ids.append(self._edges[part])
            elif part:
                ids += self._model.vocabulary.encode(part).tolist()
        return ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        if self._model.config.layout == "chat":
            return self._model.chat_template.scored(context, continuation)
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
        if not can_be_greedy(self._model.noise):
            _keep_undefined_metrics_undefined()
            return [(log_likelihood, _NotDefined()) for log_likelihood, _ in scores]
        return [(log_likelihood, is_greedy) for log_likelihood, is_greedy in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        windows = [self._windows(*request.args) for request in requests]
        flat = [window for own in windows for window in own]
        scores = iter(self._by_length("texts", self._scorer.log_likelihoods, flat, WINDOWS_AT_ONCE))
        return [sum((next(scores) for _ in own), 0.0) for own in windows]

    def _windows(self, text: str) -> list[Request]:
        """The harness's own. The first holds the BOS that opens a row, which is not scored."""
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
            writings.append(writing_of(self._model, prompt, settings, repeat=seen[request]))
            seen[request] += 1
        options = self._options
        sampler = options.sampler
        if self._steps:
            sampler = self._model.noise.sampler_for_answers(sampler, self._steps)
        chosen: dict[str, Any] = {
            "loops": self._loops,
            "adaptive": options.adaptive,
            "sampler": sampler,
            "sampler_settings": options.sampler_settings,
            "steps": self._steps,
        }
        work = partial(write, self._model, seed=options.seed, **chosen)
        name = ["writing", chosen]
        return self._share_out(work, writings, batch=self._rows_at_once, name=name)

    def _by_length(
        self,
        name: str,
        work: Callable[[list[Request]], Sequence[Any]],
        requests: Sequence[Request],
        batch: int,
    ) -> list[Any]:
        """Sorted for the work, so that a batch's rows mostly have one length."""
        lengths = [len(context) + len(answer) for context, answer in requests]
        order = np.argsort(lengths, kind="stable")
        ordered = [requests[number] for number in order]
        results = self._share_out(work, ordered, batch=batch, name=[name, self._loops])
        return [results[place] for place in np.argsort(order)]
