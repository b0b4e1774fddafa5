"""The harness's requests for text, with their settings read as by its own `hf` model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from data_pipeline.errors import UserError
from data_pipeline.manifest import fingerprint
from pretrain.draws import Ints
from pretrain.layouts import FREE, before_stop
from pretrain.model import Model
from pretrain.objectives.answer_scoring import groups
from pretrain.sampling.new_tokens import Draft

# The harness's own default.
NEW_TOKENS = 256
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
    window = layout.context_window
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
    if pattern.kind == "blocks":
        return Draft(layout, pattern, writing.given[len(layout.opening) :], writing.room).next_row()
    if pattern.kind == "full":
        return layout.open_row(given=writing.given[len(layout.opening) :]).ids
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
