"""A conversation as the tokenizer's chat template writes it, and where its answers lie."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.shards import Array, Bools
from data_pipeline.sources.conversations import MARKS, Message
from data_pipeline.vocabulary.backends import TokenizersBackend, hidden_spelling
from data_pipeline.vocabulary.loading import CHAT_TEMPLATE, Vocabulary

# Around an answer, and around the id of a special token that a message only spells.
_OPEN, _CLOSE, _SPELLED = tuple(MARKS[2:])
_QUESTION = Message("user", "a")


class Conversation(NamedTuple):
    ids: Array
    is_answer: Bools


class ChatTemplate:
    """Its text has the special tokens in the hidden spelling, which `Vocabulary.encode` reads.

    So a special token that a message spells stays text. A ValueError says why the template does
    not take a conversation.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        from tokenizers import Tokenizer, models
        from transformers import PreTrainedTokenizerFast

        if vocabulary.chat_template is None:
            raise UserError(
                "the tokenizer has no chat template; take that of an instruction-tuned model, or "
                f"put a template into {CHAT_TEMPLATE} in the tokenizer's folder"
            )
        if not isinstance(vocabulary.backend, TokenizersBackend):
            raise UserError("conversations need a tokenizer.json, and this is a SentencePiece file")
        self._backend = vocabulary.backend
        self._special = self._backend.special
        self._by_id = {str(index): spelling for spelling, index in self._special.items()}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # It only renders, so it needs no tokens but those that a template names.
        self._renderer: Any = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.BPE()),
            chat_template=vocabulary.chat_template,
            **vocabulary.special_tokens,
        )

    def text(
        self, messages: Sequence[Message], *, asks: bool = False, continues: bool = False
    ) -> str:
        """With `asks`, an answer is to follow. With `continues`, the last message goes on."""
        from jinja2 import TemplateError

        def escaped(found: re.Match[str]) -> str:
            return f"{_SPELLED}{self._special[found[0]]}{_SPELLED}"

        shown = [
            {"role": role, "content": self._spellings.sub(escaped, content)}
            for role, content in messages
        ]
        try:
            text = self._renderer.apply_chat_template(
                shown, tokenize=False, add_generation_prompt=asks, continue_final_message=continues
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it ({error})") from None
        text = self._spellings.sub(lambda found: hidden_spelling(self._special[found[0]]), text)
        return re.sub(f"{_SPELLED}(\\d+){_SPELLED}", lambda found: self._by_id[found[1]], text)

    @cached_property
    def _header(self) -> str:
        """What the template writes to ask for an answer. Some write nothing."""
        return self.text([_QUESTION], asks=True).removeprefix(self.text([_QUESTION]))

    @cached_property
    def closing(self) -> str:
        """The special token that ends an answer, with any whitespace before it. Some have none."""
        after = self.text([_QUESTION, Message("assistant", f"b{_CLOSE}")]).partition(_CLOSE)[2]
        spellings = map(hidden_spelling, self._special.values())
        token = next(filter(after.lstrip().startswith, spellings), None)
        return "" if token is None else after[: after.index(token)] + token

    @cached_property
    def _asked_whitespace(self) -> int:
        """The characters of it that end a prompt. Any more before an answer are the model's."""
        prompt = self.text([_QUESTION], asks=True)
        return len(prompt) - len(prompt.rstrip())

    def encode(self, messages: Sequence[Message]) -> Conversation:
        """An answer is all that the model writes: from the header's end to the closing token."""
        text = self.text(messages)
        marked = self.text([_marked(message) for message in messages])
        turns = marked.split(_CLOSE)
        answers = sum(message.role == "assistant" for message in messages)
        if "".join(turns).replace(_OPEN, "") != text or len(turns) != answers + 1:
            raise ValueError("the chat template rewrites an answer, so its place cannot be told")
        ids, offsets = self._backend.encode_with_offsets(text)
        spans = []
        ending = re.compile(rf"(\s*{re.escape(self.closing.strip())})?" if self.closing else "")
        position = 0
        for turn in turns[:-1]:
            start = position + self._start_in(turn)
            position += len(turn.replace(_OPEN, ""))
            closing = ending.match(text, position)
            assert closing is not None
            spans.append((start, closing.end()))
        starts, ends = np.array([*spans, (len(text), len(text) + 1)]).T
        # A token belongs to an answer if it reaches into the first one that ends after its start.
        following = ends.searchsorted(offsets[:, 0], side="right")
        return Conversation(ids, is_answer=offsets[:, 1] > starts[following])

    def _start_in(self, turn: str) -> int:
        """A template that strips an answer's reasoning strips the mark before it, too."""
        before, mark, _ = turn.partition(_OPEN)
        if self._header and self._header in before:
            return before.rindex(self._header) + len(self._header)
        if not mark:
            raise ValueError("the chat template hides where an answer begins")
        return min(len(before.rstrip()) + self._asked_whitespace, len(before))


def as_in_transformers(vocabulary: Vocabulary, name: str) -> Vocabulary:
    """Llama 2's kind of file puts a space after each special token, which transformers may undo."""
    backend = vocabulary.backend
    if vocabulary.chat_template is None or not isinstance(backend, TokenizersBackend):
        return vocabulary
    ours = json.loads(backend.content)
    if '"Prepend"' not in json.dumps(ours.get("normalizer")):
        return vocabulary
    from transformers import AutoTokenizer

    path = Path(name).expanduser()
    place = path.parent if path.is_file() else path if path.is_dir() else name
    built = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    theirs = json.loads(built.backend_tokenizer.to_str())
    ours |= {key: theirs[key] for key in ("normalizer", "pre_tokenizer")}
    return replace(vocabulary, backend=TokenizersBackend(json.dumps(ours).encode()))


def _marked(message: Message) -> Message:
    """The marks lie inside any whitespace, which a template may trim."""
    if message.role != "assistant":
        return message
    core = message.content.strip()
    return message._replace(content=message.content.replace(core, f"{_OPEN}{core}{_CLOSE}", 1))
