"""A model class for lm-evaluation-harness, for every model family."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.model import LM

from pretrain.evaluation.context import Context
from pretrain.evaluation.continuation import DRAWS, Scorer
from pretrain.network.blocks import AdaptiveStop
from pretrain.objectives.interface import Denoiser


class HarnessModel(LM):
    """Every process runs the harness on all requests, and they share out the scoring."""

    def __init__(self, context: Context, loops: int) -> None:
        super().__init__()
        model, options = context.model, context.options
        self._context, self._loops = context, loops
        stop = None if options.adaptive is None else AdaptiveStop(options.adaptive)
        self._scorer = Scorer(
            model.objective,
            Denoiser(model.network, loops, stop),
            model.config.tokenizer,
            options.draws or DRAWS,
            options.seed,
            context.rows_at_once,
        )

    def _encode(self, text: str) -> list[int]:
        return list(self._context.model.vocabulary.encode(text).tolist())

    def _score(self, context: str, answer: str) -> tuple[float, bool]:
        # The context's trailing space belongs to the answer's first token.
        whole, split = self._encode(context + answer), len(self._encode(context.rstrip()))
        split = min(split, len(whole) - bool(answer.strip()))
        parts = whole[:split], whole[split:]
        return self._scorer.log_likelihood(*parts), self._scorer.is_greedy(*parts)

    def _each(self, work: Any, requests: Sequence[Any]) -> list[Any]:
        arguments = [request.args for request in requests]
        return self._context.devices.map(lambda part: [work(*each) for each in part], arguments, 1)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return self._each(self._score, requests)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        return self._each(
            lambda text: self._scorer.log_likelihood([], self._encode(text)), requests
        )

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        return self._each(self._generate, requests)

    def _generate(self, prompt: str, settings: dict[str, Any]) -> str:
        model = self._context.model
        length, vocabulary = model.config.length, model.vocabulary
        room = min(settings.get("max_gen_toks", length), length // 2)
        prompt = vocabulary.decode(self._encode(prompt)[-max(1, length - room - 3) :])
        sampler = "greedy" if model.config.noise == "uniform" else "left-to-right"
        temperature = None if sampler == "greedy" else float(settings.get("temperature", 0))
        (sample,) = model.generate(
            prompt=prompt,
            seed=self._context.options.seed,
            sampler=sampler,
            temperature=temperature,
            loops=self._loops,
        )
        start = (
            len(self._encode(prompt + "\n"))
            if model.config.layout == "prompted"
            else 1 + len(self._encode(prompt))
        )
        ids, eos = sample.ids[start : start + room], model.config.tokenizer.eos_id
        text, until = (
            vocabulary.decode(ids[: ids.index(eos)] if eos in ids else ids),
            settings.get("until", []),
        )
        for stop in filter(None, [until] if isinstance(until, str) else until):
            text = text.partition(stop)[0]
        return text
