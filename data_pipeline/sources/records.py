"""What every reader takes and gives, and how a row of fields becomes a record."""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from data_pipeline.errors import UserError, unknown
from data_pipeline.sources.conversations import (
    Conversation,
    Fields,
    conversation_of,
    is_conversation,
    read_conversation,
    texts_of,
)
from data_pipeline.sources.detokenizers import DETOKENIZERS

logger = logging.getLogger(__name__)

MAX_RECORD_BYTES = 32 * 2**20
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet", "arrow")
DOCUMENT_RULES = ("passages", "file", "line", "line-with-end")
OVERSIZED = f"the record is over the limit of {MAX_RECORD_BYTES // 2**20} MiB"
# Each answer has a row of its own, with all that was said before it.
MAX_CONVERSATION_BYTES = 256 * 2**20
MOST_NOTES = 10
SAMPLED_RECORDS = 32

T = TypeVar("T")


@dataclass(frozen=True)
class ReadOptions:
    """How to read the inputs. Each is the `data-pipeline prepare` flag of the same name."""

    format: str | None = None
    encoding: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    documents: str = "passages"
    separator: str | None = None
    detokenizer: str | None = None
    skip_malformed: bool = False
    ignore_fields: Sequence[str] = ()
    # `prepare` sets this. For "prompted" and "chat", no field is left out in silence.
    for_layout: str | None = None
    # The command sets this. A flag that the user typed must have an effect, unlike a preset's.
    typed_flags: Collection[str] = ()

    def __post_init__(self) -> None:
        for kind, value, known in (
            ("format", self.format, FORMATS),
            ("document rule", self.documents, DOCUMENT_RULES),
            ("detokenizer", self.detokenizer, DETOKENIZERS),
        ):
            if value is not None and value not in known:
                raise unknown(kind, value, known)
        if self.separator == "" or (self.separator and self.documents != "passages"):
            raise UserError("--separator needs some text, and cannot go with --documents")
        encoding = self.encoding or "utf-8"
        try:
            "".encode(encoding)  # Also refuses codecs that are not for text, such as base64.
        except LookupError:
            raise UserError(
                f"unknown --encoding {self.encoding!r}; try latin-1, cp1252 or utf-16-le"
            ) from None

    @property
    def settings(self) -> dict[str, Any]:
        """The options as a preparation stores them."""
        settings = asdict(self) | {"ignore_fields": list(self.ignore_fields)}
        del settings["for_layout"], settings["typed_flags"]
        if not self.ignore_fields:
            del settings["ignore_fields"]
        return settings

    @cached_property
    def wants_conversations(self) -> bool:
        return self.for_layout == "chat"

    @cached_property
    def reads_every_field(self) -> bool:
        return self.for_layout in ("prompted", "chat")

    @property
    def cuts_passages(self) -> bool:
        """Whether plain text is cut by its length."""
        return self.documents == "passages" and not self.separator

    @property
    def asked_fields(self) -> list[str]:
        """The text field and then the prompt field, as far as they are named."""
        return [name for name in (self.text_field, self.prompt_field) if name]


def with_reading(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags as keyword arguments, with those about reading gathered into `reading`."""
    reading = {key: flags[key] for key in flags if key in ReadOptions.__dataclass_fields__}
    others = {key: flags[key] for key in flags if key not in reading}
    return others | {"reading": ReadOptions(**reading)}


@dataclass(frozen=True)
class Source:
    """A file, or a hub data set, which is read at the commit `revision`.

    `found_as` leads from the path that the user gave, through any subfolders, to the file.
    """

    name: str
    format: str
    size: int = 0
    modified: int = 0
    revision: str | None = None
    found_as: tuple[Path, ...] = ()

    @property
    def key(self) -> tuple[str, str, int, int]:
        """What a preparation remembers of it. It keeps the revisions apart."""
        return self.name, self.format, self.size, self.modified

    def require_unchanged(self) -> None:
        if self.format == "hub":
            return
        now = Path(self.name).stat()
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified):
            raise UserError(
                f"{self.name} changed while it was being prepared; once it is final, repeat the "
                "command, which reads it again"
            )


@dataclass(frozen=True)
class Piece:
    """Part of a source, in the format's own unit: bytes, row groups, batches or hub shards."""

    source: Source
    size: int
    start: int = 0
    end: int | None = None


class Record(NamedTuple):
    """A conversation's `text` is its answers, and its `prompt` all else that was said."""

    text: bytes
    prompt: bytes | None = None
    conversation: Conversation | None = None

    @property
    def size(self) -> int:
        return len(self.text) + len(self.prompt or b"")


@dataclass
class Tally:
    """`notes` are warnings for the user, by kind, so that many of one kind hide no other."""

    skipped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)
    notes: dict[str, list[str]] = field(default_factory=dict)

    def note(self, kind: str, text: str) -> None:
        notes = self.notes.setdefault(kind, [])
        if len(notes) < MOST_NOTES and text not in notes:
            notes.append(text)

    def skip(self, place: str, reason: object, options: ReadOptions) -> None:
        """Count or refuse a record that cannot be used, in a file whose other records can."""
        if not options.skip_malformed:
            raise UserError(f"{place}: {reason}; mend it, or pass --skip-malformed")
        self.skipped["malformed records"] += 1
        self.note("skipped", f"skipped {place}: {reason}")

    def warn(self) -> None:
        for text in chain.from_iterable(self.notes.values()):
            logger.warning("%s", text)


def first_values(values: Iterator[tuple[int, T]], options: ReadOptions) -> list[tuple[int, T]]:
    """Return a sample to choose the fields by, which ends at a record that is refused for size."""
    head = []
    for number, value in islice(values, SAMPLED_RECORDS):
        head.append((number, value))
        if isinstance(value, Exception) and str(value) == OVERSIZED and not options.skip_malformed:
            break
    return head


def nested_fields(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each field of an object, and call a nested one `a.b`."""
    for key, value in row.items():
        if isinstance(value, dict) and prefix.count(".") < 8:
            yield from nested_fields(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _lookup(row: Mapping[str, Any], name: str) -> object:
    if name in row:
        return row[name]
    outer, _, inner = name.partition(".")
    if inner and isinstance(row.get(outer), dict):
        return _lookup(row[outer], inner)
    names = ", ".join(each for each, _ in nested_fields(row))
    raise ValueError(f"the record has no field {name!r}, but only: {names}")


def _all_fields(row: Mapping[str, Any], named: Sequence[str], options: ReadOptions) -> Fields:
    """An object that holds one of the `named` fields is opened, so that its others show too."""
    opened = {name.partition(".")[0] for name in named}
    opened = {name for name in opened if isinstance(row.get(name), dict)}
    inner = nested_fields({name: row[name] for name in opened})
    outer = {name: value for name, value in row.items() if name not in opened}
    return Fields(outer | dict(inner), ignored=options.ignore_fields)


def to_record(
    row: Mapping[str, Any], fields: Sequence[str], options: ReadOptions, tally: Tally
) -> Record:
    """Make a record of the text field and any prompt field, or raise a ValueError."""
    values = [_lookup(row, name) for name in fields]
    unused: list[str] = []
    if options.wants_conversations:
        conversation, unused = read_conversation(
            _all_fields(row, fields, options),
            text_field=options.text_field,
            prompt_field=options.prompt_field,
        )
        record = _chat_record(conversation, tally)
    elif is_conversation(values[0]):
        record = _chat_record(conversation_of(cast(list[Any], values[0])), tally)
    else:
        text = _utf8(values[0], options.encoding)
        prompt = _utf8(values[1], options.encoding) if len(values) > 1 else None
        record = Record(text, prompt)
        if options.reads_every_field and any(name not in fields for name in row):
            others = _all_fields(row, fields, options)
            for name in fields:
                others.take(name)
            unused = others.unused([each.decode() for each in (text, prompt) if each is not None])
    for name in unused:
        tally.note("unused", f"the field {name!r} is not used; --ignore-field ends this warning")
    if record.size > MAX_RECORD_BYTES:
        raise ValueError(OVERSIZED)
    return record


def _chat_record(conversation: Conversation, tally: Tally) -> Record:
    roles = [message["role"] for message in conversation.messages]
    first_question = roles.index("user") if "user" in roles else 0
    asked = [place for place in conversation.answers if place > first_question]
    # No chat asks for a greeting, so that is only given.
    tally.skipped["answers before any question"] += len(conversation.answers) - len(asked)
    conversation = replace(conversation, answers=asked)
    answers: list[str] = []
    others: list[str] = []
    learned = set(conversation.answers)
    for place, message in enumerate(conversation.messages):
        (answers if place in learned else others).extend(texts_of(message))
    record = Record(_utf8(answers, None), prompt=_utf8(others, None), conversation=conversation)
    if record.size * len(learned) > MAX_CONVERSATION_BYTES:
        raise ValueError(
            f"its size times its {len(learned):,} answers is over the limit of "
            f"{MAX_CONVERSATION_BYTES // 2**20} MiB"
        )
    return record


def _utf8(value: object, encoding: str | None) -> bytes:
    if isinstance(value, str):
        try:
            return value.encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair") from None
    if isinstance(value, bytes):
        try:
            value.decode()
        except UnicodeDecodeError:
            if encoding is None:
                raise ValueError("the text is not UTF-8 (--encoding names another)") from None
            return value.decode(encoding).encode()
        return value
    if isinstance(value, list) and all(isinstance(part, str | bytes) for part in value):
        return b"\n".join(_utf8(part, encoding) for part in value)
    if value is None:
        return b""
    raise ValueError(f"the field does not hold text, but a value of type {type(value).__name__}")
