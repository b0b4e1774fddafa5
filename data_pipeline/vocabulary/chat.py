"""The tokens of a chat. Training, sampling, scoring and the export all take theirs from here.

Each answer is learned after exactly the tokens that ask for it, and up to the token that ends it.
Templates rewrite earlier turns, so each answer is rendered by itself, after the turns before it.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import Any, NamedTuple

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import MARKS, REASONING, Conversation, Message
from data_pipeline.vocabulary.backends import TokenizersBackend, hidden_spelling
from data_pipeline.vocabulary.loading import CHAT_TEMPLATE, Vocabulary
from data_pipeline.vocabulary.template_settings import switches_of, with_template_settings

# This lies between a prompt and a given start of its answer.
ANSWER_BEGINS = MARKS[2]
# This lies around the id of a special token that a message only spells.
_SPELLED = MARKS[4]
# A template is shown these in place of an answer's parts, which it might trim or cut.
_QUESTION, _TEXT, _THOUGHT = (f"{part}6f1c9d2b" for part in ("question", "text", "thought"))
_ASKING = Conversation([{"role": "user", "content": _QUESTION}])
_PLAIN = {"role": "assistant", "content": _TEXT}

_TAG = re.compile(f"{MARKS[0]}[^{MARKS[1]}]*{MARKS[1]}|<[^<>]*>")
_REASONING_TAG = re.compile("think|thought|reason", re.IGNORECASE)


class Example(NamedTuple):
    context: list[int]
    answer: list[int]


class ChatTemplate:
    """A tokenizer's template. A ValueError says why it does not take a conversation.

    Its text has the special tokens in the hidden spelling, which `Vocabulary.encode` reads. So a
    special token that a message spells stays text, except for the reasoning tags in an answer.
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
        self._vocabulary = vocabulary
        self._switches = switches_of(vocabulary.chat_template) | {"tools"}
        self._special = vocabulary.backend.special
        self._by_id = {index: spelling for spelling, index in self._special.items()}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._spellings = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # It only renders, so it needs no tokens but those that a template names.
        self._renderer: Any = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.BPE()),
            chat_template=with_template_settings(vocabulary, {}).chat_template,
            **vocabulary.special_tokens,
        )
        try:
            self._plain = self._template_text(_ASKING, self.prompt(_ASKING), _PLAIN)
            if _TEXT not in self._plain:
                raise ValueError("the chat template leaves the answers out")
        except ValueError as error:
            raise UserError(f"cannot use the tokenizer on a plain question: {error}") from None

    def prompt(self, conversation: Conversation) -> str:
        """Return the text after which the model writes the conversation's next answer."""
        text = self._render(conversation, add_generation_prompt=True)
        self._require_whole(conversation, text)
        return text

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """Yield the tokens before each answer that is to be learned, and those of the answer."""
        for key, value in conversation.variables.items():
            if value and key not in self._switches:
                raise ValueError(
                    f"the chat template does not read its chat_template_kwargs {key!r}"
                )
        messages = [
            self._with_reasoning_placed(conversation, each) for each in conversation.messages
        ]
        conversation = replace(conversation, messages=messages)
        for place in conversation.answers:
            earlier = conversation.before(place)
            prompt = self.prompt(earlier)
            example = self._encode(prompt, self._answer(earlier, prompt, messages[place]))
            if example.answer[-1] not in self.stop_ids:
                example.answer.append(self._vocabulary.info.eos)
            yield example

    def begun(self, text: str) -> list[int]:
        """Return the ids of a prompt, with any start of its answer after ANSWER_BEGINS."""
        prompt, _, start = text.partition(ANSWER_BEGINS)
        context, answer = self._encode(prompt, self._filled(prompt, self._opening, start))
        return context + answer if start else context

    def scored(self, text: str, answer: str) -> Example:
        """Return the ids with which to score an answer, without its end, after such a prompt.

        What the template writes before every answer, such as an empty reasoning, is given.
        """
        prompt, _, start = text.partition(ANSWER_BEGINS)
        context, whole = self._encode(prompt, self._filled(prompt, self._opening, start + answer))
        given = self._encode(prompt, self._filled(prompt, self._opening, start)).answer
        count = min(_shared_start(given, whole), len(whole) - 1)
        return Example(context + whole[:count], whole[count:])

    def answer_text(self, ids: Sequence[int]) -> str:
        """Return what a model has written, without its stop and without the template's own text."""
        end = next((place for place, token in enumerate(ids) if token in self.stop_ids), len(ids))
        text = self._vocabulary.decode(ids[:end])
        before_stop = self._vocabulary.decode(self.closing[:-1])
        return text.removeprefix(self._readable(self._opening)).removesuffix(before_stop)

    def message_of(self, answer_text: str) -> Message:
        """Return the message that an answer was learned from, to go on with the conversation."""
        prompt = self.prompt(_ASKING)
        outline = None
        # Where the prompt has closed the reasoning, the model has written none.
        with suppress(ValueError):
            outline = self._reasoned_outline(_ASKING, prompt, _PLAIN)
        if outline is not None:
            before, between, *_ = re.split(f"{_THOUGHT}|{_TEXT}", self._readable(outline))
            thought, found, text = answer_text.removeprefix(before).partition(between or _TEXT)
            if found and answer_text.startswith(before):
                return {"role": "assistant", "content": text, "reasoning": thought}
        opened = re.search(r"<think>\s*$", self._readable(prompt))
        if opened and "</think>" in answer_text:
            answer_text = opened[0] + answer_text
        return {"role": "assistant", "content": answer_text}

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The source's stop tokens, and the one that closes an answer if none of those does."""
        declared = self._vocabulary.stop_ids
        ending = self._vocabulary.encode(self._plain.partition(_TEXT)[2]).tolist()
        special = [token for token in ending if token in self._by_id]
        if set(declared) & set(ending):
            return declared
        return (*declared, *special[:1])

    @cached_property
    def closing(self) -> list[int]:
        """The ids that follow an answer's text, up to and with its stop."""
        ending = self._until_stop(self._plain).partition(_TEXT)[2]
        ids = self._encode(_TEXT, ending).answer
        return ids if ids and ids[-1] in self.stop_ids else [*ids, self._vocabulary.info.eos]

    @cached_property
    def answer_header(self) -> list[int]:
        """The ids between a question and its answer, by which a row shows that it is a chat."""
        return self._encode(_QUESTION, self.prompt(_ASKING).partition(_QUESTION)[2]).answer

    @property
    def _opening(self) -> str:
        return self._plain.partition(_TEXT)[0]

    def _answer(self, earlier: Conversation, prompt: str, answer: Message) -> str:
        """Return the template's text for the answer, with every character of the answer in it."""
        outline = self._reasoned_outline(earlier, prompt, answer) if "reasoning" in answer else None
        if outline is None:
            answer = _with_reasoning_in_text(answer)
            marked = answer | {"content": _TEXT if answer["content"] else ""}
            outline = self._until_stop(self._template_text(earlier, prompt, marked))
        for call in answer.get("tool_calls", ()):
            _require_call(call["function"], answer["tool_calls"], self._readable(outline))
        if _TEXT not in outline:
            # Some templates drop the text beside a tool call.
            outline = _TEXT + outline
        before, _, after = outline.partition(_TEXT)
        whole = self._filled(prompt, before, answer["content"]) + after
        thought = self._escaped(answer.get("reasoning", ""), is_answer=True)
        return whole.replace(_THOUGHT, self._hidden(thought))

    def _with_reasoning_placed(self, conversation: Conversation, message: Message) -> Message:
        """Reasoning that the template has no place for is text in later turns too, as in a chat."""
        if "reasoning" not in message:
            return message
        asking = replace(conversation, messages=_ASKING.messages)
        with suppress(ValueError):
            prompt = self._render(asking, add_generation_prompt=True)
            if self._reasoned_outline(asking, prompt, message) is None:
                return _with_reasoning_in_text(message)
        return message

    def _reasoned_outline(self, earlier: Conversation, prompt: str, answer: Message) -> str | None:
        """Return the template's text around a reasoning and its answer, if it writes both."""
        marked = answer | dict.fromkeys(REASONING, _THOUGHT)
        marked["content"] = _TEXT if answer["content"] else ""
        outline = self._until_stop(self._template_text(earlier, prompt, marked))
        has_both = _THOUGHT in outline and marked["content"] in outline
        return outline if has_both else None

    def _filled(self, prompt: str, before: str, text: str) -> str:
        """Return the answer's text after what the template puts `before` it, with no tag twice."""
        if "</think>" in text and _THOUGHT not in before:
            # The answer has its own reasoning, in place of the template's empty one.
            before = self._hidden(re.sub(r"(<think>)?\s*</think>\s*", "", self._readable(before)))
        opened = re.search(r"(<think>)(\s*)$", self._readable(prompt[-64:]))
        if opened and not before and text.startswith(opened[1]):
            text = text.removeprefix(opened[1]).removeprefix(opened[2])
        return before + self._hidden(self._escaped(text, is_answer=True))

    def _template_text(self, earlier: Conversation, prompt: str, answer: Message) -> str:
        """Return what the template writes after its prompt for this answer."""
        whole = self._render(earlier.followed_by(answer), add_generation_prompt=False)
        if whole.startswith(prompt):
            return whole.removeprefix(prompt)
        # The answer has changed the text before it, so it is written after a bare question.
        asking = replace(earlier, messages=_ASKING.messages)
        header = self._render(asking, add_generation_prompt=True).partition(_QUESTION)[2]
        whole = self._render(asking.followed_by(answer), add_generation_prompt=False)
        header_parts, parts = (_parts(each) for each in (header, whole.partition(_QUESTION)[2]))
        shared = _shared_start(header_parts, parts)
        tags_of_prompt = set(filter(_TAG.fullmatch, header_parts[shared:]))
        if tags_of_prompt & set(parts[shared:]):
            raise ValueError(
                "the chat template's prompt leaves no place for this answer's reasoning; pass its "
                "switch, such as --template-set enable_thinking=true"
            )
        return "".join(parts[shared:])

    def _until_stop(self, text: str) -> str:
        stops = (self._hidden(self._vocabulary.decode([token])) for token in self.stop_ids)
        found = re.search("|".join(map(re.escape, stops)), text)
        return text[: found.end()] if found else text.rstrip()

    def _require_whole(self, conversation: Conversation, prompt: str) -> None:
        """A template may rewrite earlier answers, but must drop nothing that the model is told."""
        parts: list[str] = []

        def mark(part: str) -> str:
            parts.append(part)
            return f"{_TEXT}x{len(parts)}x"

        marked = []
        for message in conversation.messages:
            role = message["role"]
            own = dict(message)
            if role != "assistant" and message["content"].strip():
                own["content"] = mark(f"a {role} message")
            if role != "tool" and "name" in message:
                own["name"] = mark("a speaker's name (--ignore-field name allows that)")
            if "tool_calls" in message:
                own["tool_calls"] = [
                    _with_function(call, name=mark(f"a call of {call['function']['name']}"))
                    for call in message["tool_calls"]
                ]
            marked.append(own)
        text = self._render(replace(conversation, messages=marked), add_generation_prompt=True)
        for number, part in enumerate(parts, start=1):
            if f"{_TEXT}x{number}x" not in text:
                raise ValueError(f"the chat template leaves out {part}")
        if "tools" in conversation.variables:
            others = {key: each for key, each in conversation.variables.items() if key != "tools"}
            without = replace(conversation, variables=others)
            if self._render(without, add_generation_prompt=True) == prompt:
                raise ValueError("the chat template has no place for its tools")

    def _encode(self, prompt: str, answer: str) -> Example:
        """No token spans the two, because the model is given the prompt's ids by themselves."""
        encode = self._vocabulary.encode
        context = encode(prompt).tolist()
        together = encode(prompt + answer).tolist()
        if together[: len(context)] == context:
            return Example(context, together[len(context) :])
        # By itself, the answer would get the space with which some tokenizers start a text.
        anchor = "".join(map(hidden_spelling, list(self._by_id)[:1]))
        return Example(context, encode(anchor + answer)[len(encode(anchor)) :].tolist())

    def _render(self, conversation: Conversation, *, add_generation_prompt: bool) -> str:
        from jinja2 import TemplateError

        messages = [
            self._escaped(message, is_answer=message["role"] == "assistant")
            for message in conversation.messages
        ]
        variables = self._escaped(dict(conversation.variables), is_answer=False)
        reasons = []
        # Some templates take a call's arguments only as JSON text.
        for form in (messages, list(map(_with_arguments_as_text, messages))):
            try:
                return self._hidden(
                    self._renderer.apply_chat_template(
                        form,
                        tokenize=False,
                        add_generation_prompt=add_generation_prompt,
                        **variables,
                    )
                )
            except (TemplateError, TypeError) as error:
                reasons.append(error)
        raise ValueError(f"the chat template refuses it ({reasons[0]})")

    def _escaped(self, value: Any, *, is_answer: bool) -> Any:
        """Return the value with each special token that it spells marked as text."""

        def marked(found: re.Match[str]) -> str:
            if is_answer and _REASONING_TAG.search(found[0]):
                return found[0]
            return f"{_SPELLED}{self._special[found[0]]}{_SPELLED}"

        if isinstance(value, str):
            return self._spellings.sub(marked, value)
        if isinstance(value, list):
            return [self._escaped(each, is_answer=is_answer) for each in value]
        if isinstance(value, dict):
            pairs = (self._escaped(list(pair), is_answer=is_answer) for pair in value.items())
            return dict(pairs)
        return value

    def _hidden(self, text: str) -> str:
        """Return escaped text with its special tokens hidden, and the spelled ones as they were."""
        text = self._spellings.sub(lambda found: hidden_spelling(self._special[found[0]]), text)
        return re.sub(f"{_SPELLED}(\\d+){_SPELLED}", lambda found: self._by_id[int(found[1])], text)

    def _readable(self, text: str) -> str:
        hidden = f"{MARKS[0]}(\\d+):[^{MARKS[1]}]*{MARKS[1]}"
        return re.sub(hidden, lambda found: self._by_id[int(found[1])], text)


def _shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _parts(text: str) -> list[str]:
    """Cut a text into tags and single characters."""
    return re.findall(f"{_TAG.pattern}|.", text, re.DOTALL)


def _require_call(function: Mapping[str, Any], calls: Sequence[Any], written: str) -> None:
    name = function["name"]
    count = sum(call["function"]["name"] == name for call in calls)
    keys = function["arguments"] if isinstance(function["arguments"], dict) else ()
    if written.count(name) < count or not all(key in written for key in keys):
        raise ValueError(f"the chat template leaves out a call of {name}")


def _with_reasoning_in_text(message: Message) -> Message:
    if "reasoning" not in message:
        return message
    plain = {key: value for key, value in message.items() if key not in REASONING}
    return plain | {"content": f"<think>\n{message['reasoning']}\n</think>\n\n{message['content']}"}


def _with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    return call | {"function": call["function"] | changes}


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(_with_function(call, arguments=arguments))
    return message | {"tool_calls": calls}
