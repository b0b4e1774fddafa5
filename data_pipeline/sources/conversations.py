"""A record's conversation, in the form of transformers or of ShareGPT."""

import json
from collections.abc import Collection
from typing import NamedTuple

USUAL_NAMES = ("messages", "conversations", "conversation")
# A field beside the conversation, which then opens it.
SYSTEM_FIELD = "system"

# The keys of a message's role and of its text.
_FORMS = (("role", "content"), ("from", "value"))
_ROLES = {
    "system": "system",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
}
# Leaving these out would change what is learned. Each has the values at which it says nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "tool_calls": (None, []),
    "function_call": (None,),
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), (None, "")),
    **dict.fromkeys(("weight", "loss", "train"), (None, 1)),
}
# Unicode keeps these for a program's own use, and `vocabulary/chat.py` marks places with them.
MARKS = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4"


class Message(NamedTuple):
    role: str
    content: str


def are_keys_of_message(keys: Collection[str]) -> bool:
    return any(role in keys and content in keys for role, content in _FORMS)


def is_conversation(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return any(isinstance(each, dict) and are_keys_of_message(each) for each in value)


def messages_of(value: object, system: object = None) -> tuple[Message, ...]:
    """A table's cell holds the list as JSON. A ValueError says what is wrong."""
    if isinstance(value, str | bytes) and value.strip():
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise ValueError("the field holds plain text, and not a list of messages") from None
    if not value:
        return ()
    if not isinstance(value, list):
        raise ValueError("the field does not hold a list of messages")
    messages = [_message(each) for each in value]
    if system:
        opening = Message("system", _text(system))
        if messages[0].role != "system":
            messages.insert(0, opening)
        elif messages[0] != opening:
            raise ValueError(f"its field {SYSTEM_FIELD!r} differs from its first message")
    return tuple(messages)


def _message(stored: object) -> Message:
    keys = stored.keys() if isinstance(stored, dict) else ()
    # In a table, each message has the keys of all the others, with nulls.
    forms = [form for form in _FORMS if isinstance(stored, dict) and stored.get(form[0])]
    if not (isinstance(stored, dict) and forms):
        found = f", but only: {', '.join(keys)}" if keys else ""
        raise ValueError(f"a message has neither role and content, nor from and value{found}")
    role_key, content_key = forms[0]
    role = _ROLES.get(str(stored[role_key]).strip().casefold())
    if role is None:
        raise ValueError(
            f"a message has the unknown role {stored[role_key]!r}, and these are known: "
            f"{', '.join(_ROLES)}"
        )
    for key, silent in _UNSUPPORTED.items() if role == "assistant" else ():
        if stored.get(key) not in silent:
            raise ValueError(f"a message has {key}, which is not supported")
    return Message(role, _text(stored.get(content_key)))


def _text(content: object) -> str:
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict) and content.get("type") == "text":
        content = content.get("text")
    if isinstance(content, bytes):
        content = content.decode()
    if not isinstance(content, str):
        raise ValueError("a message's content is not text")
    if any(mark in content for mark in MARKS):
        raise ValueError("a message holds one of the noncharacters U+FDD0 to U+FDD4")
    return content
