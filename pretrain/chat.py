"""A conversation with a model, which forgets its oldest turns when it outgrows the row."""

import logging
from collections.abc import Callable, Sequence

from data_pipeline.sources.conversations import Message
from pretrain.model import Model, Sample

logger = logging.getLogger(__name__)

Generate = Callable[[Sequence[Message], int | None], list[Sample]]


class Chat:
    def __init__(self, model: Model, system: str | None = None) -> None:
        self._model = model
        self._opening = [{"role": "system", "content": system}] if system else []
        # Questions and their answers, in turn.
        self._history: list[Message] = []

    def answer(
        self, question: str, *, generate: Generate, max_new_tokens: int | None = None
    ) -> list[Sample]:
        """Return what `generate` makes of the turns and a limit. The first sample is remembered."""
        asked = {"role": "user", "content": question}
        remembered = len(self._history)
        samples = None
        while self._history and not (samples := self._try(asked, generate, max_new_tokens)):
            del self._history[:2]
        if forgotten := remembered - len(self._history):
            logger.warning(
                "the conversation has outgrown the model's %d tokens, so its oldest %d turns are "
                "dropped",
                self._model.config.length,
                forgotten,
            )
        samples = samples or generate([*self._opening, asked], max_new_tokens)
        self._history += [asked, self._model.chat_template.message_of(samples[0].text)]
        return samples

    def _try(
        self, asked: Message, generate: Generate, max_new_tokens: int | None
    ) -> list[Sample] | None:
        """Return None if the history leaves the answer too little room to end in."""
        model = self._model
        turns = [*self._opening, *self._history, asked]
        given = len(model.vocabulary.encode(model.prompt_text(turns)))
        room = model.config.length - given
        enough = min(max_new_tokens or model.config.length, max(1, model.config.length // 4))
        if room < 1:
            return None
        goes_past_row = room >= enough and model.config.network.pattern.kind != "full"
        limit = max_new_tokens if goes_past_row else max_new_tokens and min(max_new_tokens, room)
        samples = generate(turns, limit)
        has_ended = not set(model.stop_ids).isdisjoint(samples[0].ids[given:])
        return samples if has_ended or room >= enough else None
