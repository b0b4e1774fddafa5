"""Which field of a source's records holds the text. It is guessed only where that is safe."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum, auto

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import CONVERSATION_FIELDS, is_conversation, plain_name
from data_pipeline.sources.records import ReadOptions, Tally

USUAL_NAMES = ("text", "content", "body", "document", "article", "sentence")
_LABEL_NAME = re.compile(
    r"(.*[\W_]|.*[a-z](?=[A-Z]))?"
    r"(?i:(id|uid|uuid|guid|key|url|uri|link|path|version|hash|md5|sha\d*|date|timestamp)s?)"
)
_LABEL_VALUE = re.compile(
    r"(\w+://|www\.)\S+|v?\d+(\.\d+)+([-+]\S+)?|[0-9a-f-]{32,64}|[A-Za-z]*[-_]?\d+"
)


class UnclearFieldError(UserError):
    """`prose` has the fields that could hold the text."""

    prose: Sequence[str] = ()


class Kind(Enum):
    TEXT = auto()
    # Strings that look like ids, URLs or versions.
    LABEL = auto()
    LIST_OF_STRINGS = auto()
    CONVERSATION = auto()
    # Other lists of objects or of lists, somewhere in which the text could be.
    NESTED = auto()
    OTHER = auto()


def kind_of(values: Sequence[object]) -> Kind:
    """Judge a field by a sample of its values. One with nothing but nulls may hold text."""
    present = [value for value in values if value not in (None, "")]
    strings = [value for value in present if isinstance(value, str)]
    if strings or not present:
        return Kind.LABEL if strings and all(map(_LABEL_VALUE.fullmatch, strings)) else Kind.TEXT
    lists = [value for value in present if isinstance(value, list)]
    items = [item for value in lists for item in value]
    if is_conversation(items):
        return Kind.CONVERSATION
    if any(isinstance(item, dict) for item in items):
        return Kind.NESTED
    return kind_of_list(kind_of(items)) if lists else Kind.OTHER


def kind_of_list(items: Kind) -> Kind:
    if items in (Kind.TEXT, Kind.LABEL):
        return Kind.LIST_OF_STRINGS
    return Kind.OTHER if items is Kind.OTHER else Kind.NESTED


def has_usual_name(field: str) -> bool:
    return plain_name(field) in USUAL_NAMES


def choose_fields(
    name: str, kinds: Mapping[str, Kind], options: ReadOptions, tally: Tally, *, complete: bool
) -> list[str]:
    """Return the text field, and then any prompt field. A chat has only those that are asked for.

    Unless `kinds` is `complete`, it is of the first records, and later ones may have more.
    """
    # A conversation's parts may be lists or numbers, and each record says what it lacks.
    complete = complete and not options.wants_conversations
    prompts = []
    if options.prompt_field:
        prompts.append(_named(name, kinds, options.prompt_field, "--prompt-field", complete))
    if options.text_field:
        chosen = _named(name, kinds, options.text_field, "--text-field", complete)
    elif options.wants_conversations:
        return prompts
    else:
        chosen = _guessed(name, {key: kinds[key] for key in kinds if key not in prompts})
    tally.text_fields.add(chosen)
    return [chosen, *prompts]


def _named(name: str, kinds: Mapping[str, Kind], wanted: str, flag: str, complete: bool) -> str:
    """Return the field of that name, or else the only one that differs in case or padding alone."""
    alike = [field for field in kinds if plain_name(field) == wanted.casefold()]
    found = alike[0] if wanted not in kinds and len(alike) == 1 else wanted
    if complete and found not in kinds:
        raise UserError(
            f"{name} has no field {wanted!r} ({flag}); its fields are: {', '.join(kinds)}"
        )
    if complete and kinds[found] in (Kind.NESTED, Kind.OTHER):
        raise UserError(f"the field {found!r} of {name} does not hold text; check {flag}")
    return found


def _guessed_conversation(name: str, kinds: Mapping[str, Kind]) -> str:
    found = [field for field in kinds if kinds[field] is Kind.CONVERSATION]
    candidates = [field for field in found if plain_name(field) in CONVERSATION_FIELDS] or found
    if len(candidates) > 1:
        raise UserError(
            f"{name} holds conversations; pass --layout chat, or --text-field with "
            f"one of: {', '.join(candidates)}"
        )
    return candidates[0]


def _guessed(name: str, kinds: Mapping[str, Kind]) -> str:
    if Kind.CONVERSATION in kinds.values() and not any(map(has_usual_name, kinds)):
        return _guessed_conversation(name, kinds)
    strings = [field for field in kinds if kinds[field] in (Kind.TEXT, Kind.LABEL)]
    lists = [field for field in kinds if kinds[field] in (Kind.LIST_OF_STRINGS, Kind.NESTED)]
    usual = list(filter(has_usual_name, [*strings, *lists]))
    candidates = (
        [field for field in usual if plain_name(field) == "text"] or usual or [*strings, *lists]
    )
    if len(candidates) == 1 and (field := candidates[0]) in strings:
        is_label = kinds[field] is Kind.LABEL or _LABEL_NAME.fullmatch(field)
        if plain_name(field) == "text" or not is_label:
            return field
    remarks = {Kind.LIST_OF_STRINGS: " (a list of strings)", Kind.NESTED: " (nested lists)"}
    listing = ", ".join(f + remarks.get(kinds[f], "") for f in [*strings, *lists] or kinds)
    advice = ". Text in nested lists must first be saved as one string a record"
    error = UnclearFieldError(
        f"cannot tell which field of {name} holds the text; pass --text-field with one of: "
        f"{listing}{advice if Kind.NESTED in kinds.values() else ''}"
    )
    error.prose = [field for field in kinds if kinds[field] in (Kind.TEXT, Kind.LIST_OF_STRINGS)]
    raise error
