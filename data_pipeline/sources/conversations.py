"""A record's conversation, from the forms in which people save one, as transformers takes it.

Each function raises a ValueError that says what is wrong with the record.
"""

import ast
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
# The first of these that a record has is its question. Those of `_INPUTS` follow an instruction.
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_INPUTS = ("input", "context")
_ANSWERS = ("completion", "output", "answer", "response", "solution")
_SYSTEM = ("system", "system_prompt")
# Templates differ in which of these they read, so a message with reasoning gets all three.
REASONING = ("reasoning_content", "thinking", "reasoning")
# At 0 or false, these switch an answer off.
_SWITCHES = ("weight", "loss", "train", "training", "trainable")
_MEANINGFUL = {
    *CONVERSATION_FIELDS,
    *_QUESTIONS,
    *_INPUTS,
    *_ANSWERS,
    *_SYSTEM,
    *REASONING,
    *_SWITCHES,
    *("system_message", "instructions", "inputs", "contexts", "passage", "documents", "history"),
    *("choices", "options", "chosen", "rejected", "label", "rationale", "prefix", "refusal"),
    *("tools", "functions", "tool_calls", "function_call", "chat_template_kwargs"),
    *("mask", "loss_mask", "completion_mask", "train_detail"),
    *("image", "images", "audio", "audios", "video", "videos"),
}

# The keys of a message's role and of its text.
_FORMS = (("role", "content"), ("from", "value"))
_ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
}
# Unicode keeps these for a program's own use, and `vocabulary/chat.py` marks places with them.
MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """`answers` are the places of the messages to learn. The template is given the `variables`."""

    messages: Sequence[Message]
    answers: Sequence[int] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)

    def before(self, place: int) -> "Conversation":
        return replace(self, messages=self.messages[:place], answers=())

    def followed_by(self, message: Message) -> "Conversation":
        return replace(self, messages=[*self.messages, message])


def texts_of(message: Message) -> list[str]:
    """Return what a message says: its reasoning, its text and its tool calls."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    spelled = [json.dumps(call, ensure_ascii=False, default=str) for call in calls]
    texts = [message.get("reasoning", ""), message["content"], *spelled]
    return [text for text in texts if text.strip()]


class Fields:
    """A record or a message, which knows which of its fields nobody has taken."""

    def __init__(self, stored: Mapping[str, Any], ignored: Collection[str] = ()) -> None:
        self.ignored = ignored
        self.names = list(stored)
        self.left = {
            name: value
            for name, value in stored.items()
            if name not in ignored and value not in (None, "", b"", [], {})
        }

    def among(self, names: Sequence[str]) -> list[str]:
        """Return those of the names that are left, in any case and as the record spells them."""
        return [own for name in names for own in self.left if plain_name(own) == plain_name(name)]

    def take(self, *names: str) -> Any:
        """Return the value of the first of these fields that is left, or None."""
        found = self.among(names)
        return self.left.pop(found[0]) if found else None

    def unused(self, used_texts: Sequence[str]) -> list[str]:
        """Return the names of those that are left, unless one could change what is learned."""
        for name, value in self.left.items():
            if _could_matter(name, value) and not _repeats(name, value, used_texts):
                raise ValueError(
                    f"it has {name!r}, which could change the meaning and would not be learned "
                    f"(--ignore-field {name} leaves it out)"
                )
        return list(self.left)


def plain_name(name: str) -> str:
    return name.strip().casefold()


def _could_matter(name: str, value: object) -> bool:
    own_name = plain_name(name).rpartition(".")[2]
    if own_name in _MEANINGFUL:
        return not (own_name in (*_SWITCHES, "label") and value in (1, "1"))
    parts = value if isinstance(value, list) else [value]
    return is_conversation(value) or any(map(_is_prose, parts))


def _is_prose(value: object) -> bool:
    """Five words are, and so are twenty characters of a script that has no spaces."""
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=4)) > 4 or (len(value) >= 20 and not value.isascii())


def _repeats(name: str, value: object, texts: Sequence[str]) -> bool:
    """Many data sets keep a copy of the question, or of the whole record in some template."""
    if not isinstance(value, str):
        return False
    if value.strip() in map(str.strip, texts):
        return True
    paragraphs = (part.strip() for text in texts for part in text.split("\n\n"))
    return plain_name(name) not in _MEANINGFUL and all(part in value for part in paragraphs)


def are_keys_of_message(keys: Collection[str]) -> bool:
    return any(role in keys and content in keys for role, content in _FORMS)


def is_conversation(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(each, dict) and are_keys_of_message(each) for each in value)


def without_nulls(value: Any) -> Any:
    """In a table, each object has the keys of all the others in its column, with nulls."""
    if isinstance(value, list):
        return [without_nulls(each) for each in value]
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    return value


def conversation_of(messages: Iterable[Mapping[str, Any]]) -> Conversation:
    return read_conversation(Fields({"messages": list(messages)}))[0]


def read_conversation(
    record: Fields, *, text_field: str | None = None, prompt_field: str | None = None
) -> tuple[Conversation, list[str]]:
    """Return the record's conversation, and the names of the harmless fields that it leaves out."""
    prompt, completion = _prompt_and_completion(record, text_field, prompt_field)
    stored = [_message_fields(_parsed(each), record.ignored) for each in (*prompt, *completion)]
    messages = [_message(each) for each in stored]
    if reasoning := record.take(*REASONING):
        if not messages or messages[-1]["role"] != "assistant" or "reasoning" in messages[-1]:
            raise ValueError("its reasoning belongs to no answer, or to one that has its own")
        messages[-1] |= dict.fromkeys(REASONING, _text(reasoning))
    answers = [
        place
        for place, (message, own) in enumerate(zip(messages, stored, strict=True))
        if _is_learned(message, own) and place >= len(prompt)
    ]
    if not _is_switched_on(record):
        answers = []
    if system := record.take(*_SYSTEM):
        opening = {"role": "system", "content": _text(system)}
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, opening)
            answers = [place + 1 for place in answers]
        elif messages[0] != opening:
            raise ValueError("its system prompt differs from its first message")
    conversation = Conversation(messages, answers, variables=_variables(record))
    whole = json.dumps([messages, conversation.variables], ensure_ascii=False, default=str)
    if any(mark in whole for mark in MARKS):
        raise ValueError("a message holds one of the noncharacters U+FDD0 to U+FDD4")
    texts = [text for message in messages for text in texts_of(message)]
    unused = [name for each in (record, *stored) for name in each.unused(texts)]
    return conversation, unused


def _prompt_and_completion(
    record: Fields, text_field: str | None, prompt_field: str | None
) -> tuple[list[Any], list[Any]]:
    """Return the stored messages that are only given, and those whose answers are learned."""
    names = ", ".join(record.names)
    candidates = [text_field] if text_field else record.among(CONVERSATION_FIELDS)
    candidates = candidates or record.among(_ANSWERS)
    candidates = candidates or [name for name in record.left if is_conversation(record.left[name])]
    if len(candidates) > 1:
        raise ValueError(f"--text-field must say which of these to learn: {', '.join(candidates)}")
    is_blank = any(plain_name(name) in (*CONVERSATION_FIELDS, *_ANSWERS) for name in record.names)
    if not (candidates or is_blank):
        raise ValueError(
            "no field holds a list of messages or an answer; name a question and its answer with "
            f"--prompt-field and --text-field, out of: {names}"
        )
    if not record.among(candidates):
        record.left.clear()
        return [], []
    (name,) = candidates
    stored = record.take(name)
    learned = _listed(stored)
    if isinstance(learned, list) and not (plain_name(name) in _ANSWERS or prompt_field):
        return [], learned
    if isinstance(learned, str) and plain_name(name) in CONVERSATION_FIELDS:
        raise ValueError(f"its field {name!r} holds plain text, and not a list of messages")
    questions = record.among([prompt_field] if prompt_field else _QUESTIONS)
    if not questions and not isinstance(learned, list):
        raise ValueError(f"its question is empty, or needs --prompt-field with one of: {names}")
    given = _listed(record.take(questions[0])) if questions else []
    if isinstance(given, str):
        if plain_name(questions[0]) == "instruction" and record.among(_INPUTS):
            given += f"\n\n{_text(record.take(*_INPUTS))}"
        if isinstance(stored, str):
            # After a question in plain text, an answer is text, whatever it looks like.
            learned = stored
        given = [{"role": "user", "content": given}]
    if isinstance(learned, str):
        learned = [{"role": "assistant", "content": learned}]
    return given, learned


def _parsed(value: Any) -> Any:
    """A table's cell holds a list or an object as JSON. Any other text stays as it is."""
    if not isinstance(value, str | bytes):
        return value
    try:
        # pandas writes a list of messages as Python spells it.
        is_python = isinstance(value, str) and re.match(r"\[\{'\w+': ", value)
        parsed = ast.literal_eval(str(value)) if is_python else json.loads(value, strict=False)
    except SyntaxError:
        raise ValueError("a field holds a list that is neither JSON nor Python") from None
    except (ValueError, RecursionError):
        return value
    return parsed if isinstance(parsed, list | dict) else value


def _listed(value: Any) -> list[Any] | str:
    if isinstance(value, list):
        return value
    parsed = _parsed(value)
    is_list = isinstance(parsed, list) and is_conversation(list(map(_parsed, parsed)))
    return parsed if is_list else _text(value)


def _variables(record: Fields) -> dict[str, Any]:
    variables = _parsed(record.take("chat_template_kwargs")) or {}
    if not isinstance(variables, dict):
        raise ValueError("its chat_template_kwargs are not an object")
    own = variables.pop("tools", None)
    tools = _parsed(record.take("tools", "functions")) or own
    if not tools:
        return variables
    if not isinstance(tools, list):
        raise ValueError("its tools are not a list")
    return variables | {"tools": list(map(_as_function, tools))}


def _as_function(stored: Any) -> dict[str, Any]:
    """ShareGPT and OpenAI's older form give a tool or a call without this wrapper."""
    stored = _parsed(stored)
    function = stored.get("function", stored) if isinstance(stored, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a tool or a call is not an object with a name")
    return dict(stored) if "function" in stored else {"type": "function", "function": function}


def _message_fields(stored: object, ignored: Collection[str]) -> Fields:
    if not isinstance(stored, dict):
        raise ValueError("a message is not an object with a role and a content")
    if not any(stored.get(role) for role, _ in _FORMS):
        raise ValueError(
            f"a message has neither role and content, nor from and value, but only: "
            f"{', '.join(stored)}"
        )
    has_text = any(stored.get(content) is not None for _, content in _FORMS)
    if not (has_text or any(map(stored.get, ("tool_calls", "function_call", *REASONING)))):
        raise ValueError("a message's content is not text")
    return Fields(stored, ignored)


def _message(stored: Fields) -> Message:
    name = str(stored.take("role", "from"))
    if plain_name(name) not in _ROLES:
        raise ValueError(
            f"a message has the unknown role {name!r}, and these are known: {', '.join(_ROLES)}"
        )
    content = stored.take("content", "value")
    message: Message = {"role": _ROLES[plain_name(name)], "content": ""}
    calls = None
    if plain_name(name) == "function_call":
        calls = _parsed(content)
    elif content is not None:
        message["content"] = _text(content)
    for key in ("name", "tool_call_id"):
        if (value := stored.take(key)) is not None:
            message[key] = value
    if message["role"] != "assistant":
        return message
    if reasoning := stored.take(*REASONING):
        message |= dict.fromkeys(REASONING, _text(reasoning))
    if calls := calls or _parsed(stored.take("tool_calls", "function_call")):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    return message


def _tool_call(stored: object) -> dict[str, Any]:
    """OpenAI stores the arguments as JSON text, which most templates would quote once more."""
    call = _as_function(stored)
    function = call["function"]
    arguments = _parsed(function.get("arguments") or function.get("parameters") or {})
    return {"type": "function"} | call | {"function": function | {"arguments": arguments}}


def _is_learned(message: Message, stored: Fields) -> bool:
    if message["role"] == "assistant":
        return _is_switched_on(stored) and bool(texts_of(message))
    for name in stored.among(_SWITCHES):
        if stored.left.pop(name) != 0:
            raise ValueError(
                f"a {message['role']} message has {name}, and only answers are learned"
            )
    return False


def _is_switched_on(stored: Fields) -> bool:
    values = {name: stored.left.pop(name) for name in stored.among(_SWITCHES)}
    # A CSV cell holds text.
    meanings = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
    for name, value in values.items():
        if plain_name(str(value)) not in meanings:
            raise ValueError(f"it has {name} = {value!r}, and only 0 and 1 are supported")
    return all(meanings[plain_name(str(value))] for value in values.values())


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict) and content.get("type") == "text":
        Fields(content, ignored=("type", "text")).unused(used_texts=[_text(content.get("text"))])
        content = content.get("text")
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if isinstance(content, bytes):
        content = content.decode()
    if not isinstance(content, str):
        kind = content.get("type") if isinstance(content, dict) else None
        raise ValueError(f"a message's content is not text{f', but {kind}' if kind else ''}")
    return content
