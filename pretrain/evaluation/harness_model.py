"""A model class for lm-evaluation-harness, for every model family."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from lm_eval.api.model import LM

from pretrain.evaluation.context import Context
from pretrain.evaluation.continuation import DRAWS, Request, Scorer, groups
from pretrain.network.blocks import AdaptiveStop
from pretrain.objectives.interface import Denoiser
from pretrain.sampling.prompts import row_for

ANSWERS_AT_ONCE = 64
DOCUMENTS_AT_ONCE = 4


class _Writing(NamedTuple):
    """A request for text. The answer may take `room` tokens."""

    prompt: str
    room: int
    temperature: float | None
    until: list[str]


class HarnessModel(LM):
    """Every process runs the harness on all requests, and they share out the scoring."""

    def __init__(self, context: Context, loops: int) -> None:
        super().__init__()
        model = context.model
        options = context.options
        self._context = context
        self._loops = loops
        self._sampler = model.noise.answering_sampler
        stop = None if options.adaptive is None else AdaptiveStop(options.adaptive)
        self._scorer = Scorer(
            model.objective,
            Denoiser(model.network, loops, stop),
            model.config.tokenizer,
            draws=options.draws or DRAWS,
            seed=options.seed,
            rows_at_once=options.batch,
        )

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        def score(batch: list[Request]) -> list[tuple[float, bool]]:
            scores = self._scorer.log_likelihoods(batch)
            return list(zip(scores, self._scorer.are_greedy(batch), strict=True))

        encoded = [self._split(*request.args) for request in requests]
        results = self._by_length("answers", score, encoded, ANSWERS_AT_ONCE)
        return [(score, is_greedy) for score, is_greedy in results]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        encoded = [Request([], self._encode(*request.args)) for request in requests]
        return self._by_length("texts", self._scorer.log_likelihoods, encoded, DOCUMENTS_AT_ONCE)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        writings = [self._writing(*request.args) for request in requests]
        context = self._context
        return context.map(
            self._write, writings, batch=context.rows_at_once, name=["writing", self._loops]
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._context.model.vocabulary.encode(text).tolist())

    def _split(self, context: str, answer: str) -> Request:
        # The context's trailing space belongs to the answer's first token.
        whole = self._encode(context + answer)
        split = len(self._encode(context.rstrip()))
        if answer.strip():
            split = min(split, len(whole) - 1)
        return Request(whole[:split], whole[split:])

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
        results = self._context.map(work, ordered, batch=batch, name=[name, self._loops])
        return [results[place] for place in np.argsort(order)]

    def _writing(self, prompt: str, settings: dict[str, Any]) -> _Writing:
        model = self._context.model
        length = model.config.length
        room = min(settings.get("max_gen_toks", length), length // 2)
        kept = self._encode(prompt)[-max(1, length - room - 3) :]
        temperature = None if self._sampler == "greedy" else float(settings.get("temperature", 0))
        until = settings.get("until", [])
        return _Writing(
            prompt=model.vocabulary.decode(kept),
            room=room,
            temperature=temperature,
            until=[until] if isinstance(until, str) else list(until),
        )

    def _write(self, writings: list[_Writing]) -> list[str]:
        model = self._context.model
        options = self._context.options
        config = model.config
        texts = [""] * len(writings)
        for numbers in groups(range(len(writings)), key=lambda n: writings[n].temperature):
            sampling = model.sampling(
                sampler=self._sampler,
                temperature=writings[numbers[0]].temperature,
                loops=self._loops,
                adaptive=options.adaptive,
            )
            rows = [
                row_for(model.vocabulary, config.layout, config.length, writings[number].prompt)
                for number in numbers
            ]
            # Each is sample number 0, so that its draws do not depend on the other requests.
            indices = [0] * len(rows)
            samples = model.complete(np.array(rows), indices, sampling, seed=options.seed)
            for number, sample in zip(numbers, samples, strict=True):
                texts[number] = self._answer(writings[number], sample.ids)
        return texts

    def _answer(self, writing: _Writing, row: list[int]) -> str:
        model = self._context.model
        if model.config.layout == "prompted":
            start = len(self._encode(writing.prompt + "\n"))
        else:
            start = 1 + len(self._encode(writing.prompt))
        ids = row[start : start + writing.room]
        eos = model.config.tokenizer.eos
        if eos in ids:
            ids = ids[: ids.index(eos)]
        text = model.vocabulary.decode(ids)
        for stop in filter(None, writing.until):
            text = text.partition(stop)[0]
        return text
