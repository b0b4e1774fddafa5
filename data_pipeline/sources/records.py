"""What every reader takes and gives."""

import codecs
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from data_pipeline.errors import UserError, unknown
from data_pipeline.sources.detokenizers import DETOKENIZERS

MAX_RECORD_BYTES = 32 * 2**20
FORMATS = ("text", "jsonl", "json", "csv", "tsv", "tsv-unquoted", "parquet", "arrow")
DOCUMENT_RULES = ("passages", "file", "line", "line-with-end")
_USUAL_TEXT_FIELDS = ("text", "content", "body", "document", "article", "sentence")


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
            codecs.lookup(encoding)
            "".encode(encoding)  # Refuses codecs that are not for text, such as base64.
        except LookupError:
            raise UserError(
                f"unknown --encoding {self.encoding!r}; try latin-1, cp1252 or utf-16-le"
            ) from None

    @property
    def asked_fields(self) -> list[str]:
        """The text field and then the prompt field, as far as they are named."""
        return [name for name in (self.text_field, self.prompt_field) if name]


def with_reading(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags as keyword arguments, with those about reading gathered into `reading`."""
    reading = {}
    keywords = {}
    for key, value in flags.items():
        if key in ReadOptions.__dataclass_fields__:
            reading[key] = value
        else:
            keywords[key] = value
    keywords["reading"] = ReadOptions(**reading)
    return keywords


@dataclass(frozen=True)
class Source:
    """A file, or a hub data set."""

    name: str
    format: str
    size: int = 0
    modified: int = 0


@dataclass(frozen=True)
class Piece:
    """Part of a source, in the format's own unit: bytes, row groups, batches or hub shards."""

    source: Source
    size: int
    start: int = 0
    end: int | None = None


class Record(NamedTuple):
    text: bytes
    prompt: bytes | None = None

    @property
    def size(self) -> int:
        return len(self.text) + len(self.prompt or b"")


class Malformed(NamedTuple):
    """A record that cannot be used, in a file whose other records can."""

    place: str
    reason: str


@dataclass
class Tally:
    skipped: Counter[str] = field(default_factory=Counter)
    text_fields: set[str] = field(default_factory=set)


def oversized(place: str) -> UserError:
    return UserError(
        f"{place}: a record is over the limit of {MAX_RECORD_BYTES // 2**20} MiB; "
        "cut it into smaller documents, or check --format"
    )


def choose_fields(
    name: str, is_text: Mapping[str, bool], options: ReadOptions, tally: Tally
) -> list[str]:
    """The text field, then the prompt field if one is asked for, out of a source's fields."""
    prompts = []
    if options.prompt_field:
        prompts.append(
            _find_field(name, is_text, wanted=options.prompt_field, flag="--prompt-field")
        )
    if options.text_field:
        chosen = _find_field(name, is_text, wanted=options.text_field, flag="--text-field")
    else:
        chosen = _guess_text_field(name, is_text, taken=prompts)
    tally.text_fields.add(chosen)
    return [chosen, *prompts]


def _find_field(name: str, is_text: Mapping[str, bool], *, wanted: str, flag: str) -> str:
    """The field of that name, or else the only one that differs in case or padding alone."""
    alike = [found for found in is_text if found.strip().casefold() == wanted.casefold()]
    if wanted in is_text:
        found = wanted
    elif len(alike) == 1:
        found = alike[0]
    else:
        raise UserError(
            f"{name} has no field {wanted!r} ({flag}); its fields are: {_listing(is_text)}"
        )
    if not is_text[found]:
        raise UserError(f"the field {found!r} of {name} does not hold text; check {flag}")
    return found


def _guess_text_field(name: str, is_text: Mapping[str, bool], *, taken: list[str]) -> str:
    texts = [found for found in is_text if is_text[found] and found not in taken]
    usual = [found for found in texts if found.strip().casefold() in _USUAL_TEXT_FIELDS]
    named_text = [found for found in usual if found.strip().casefold() == "text"]
    candidates = named_text or usual or texts
    if len(candidates) != 1:
        choices = ", ".join(texts) or _listing(is_text)
        raise UserError(
            f"cannot tell which field of {name} holds the text; "
            f"pass --text-field with one of: {choices}"
        )
    return candidates[0]


def _listing(is_text: Mapping[str, bool]) -> str:
    return ", ".join(is_text) or "none"


def to_record(values: list[object], encoding: str | None = None) -> Record:
    """A record of the chosen fields' values. A ValueError says why they do not make one."""
    return Record(*[_utf8(value, encoding) for value in values])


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
    if value is None:
        return b""
    raise ValueError(f"the field holds a value of type {type(value).__name__}, not text")
