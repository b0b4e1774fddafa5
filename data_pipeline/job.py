"""One task of a preparation: read, tokenize, split and write shards, then leave a receipt."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from data_pipeline.errors import UserError
from data_pipeline.locking import lock_on
from data_pipeline.manifest import MANIFEST, SPLITS, ShardInfo, TokenizerInfo
from data_pipeline.paragraphs import ParagraphLists, Passage, Unit, divide_passages
from data_pipeline.shards import Documents, offsets_of, shard_problem, write_shard
from data_pipeline.sifting import Sieve
from data_pipeline.sources.conversations import texts_of
from data_pipeline.sources.records import ReadOptions, Record, Tally
from data_pipeline.sources.tasks import Task, read_task
from data_pipeline.stored import fingerprint, write_bytes
from data_pipeline.vocabulary.backends import Encode, encode_in_parts
from data_pipeline.vocabulary.chat import ChatTemplate, Example
from data_pipeline.vocabulary.fast import NotFastError, fast_encoder
from data_pipeline.vocabulary.loading import ADDED_SPELLINGS, Vocabulary

logger = logging.getLogger(__name__)

WORK = ".work"
# In WORK. It exists once the passages have turned out to repeat each other too much.
BY_PARAGRAPH = "split-by-paragraph"
BATCH_BYTES = 2**21
BATCH_RECORDS = 16384
SHARD_TOKENS = 2**25
_GREETING_CHARACTERS = 12


class Receipt(BaseModel):
    """What a finished task made. A task without one is done again from its start."""

    shards: dict[str, list[ShardInfo]]
    skipped: dict[str, int]
    text_fields: list[str]
    unknown_tokens: int
    fallback: str | None = None
    notes: dict[str, list[str]] = {}


@dataclass(frozen=True, kw_only=True)
class Job:
    """Task `number`, which sends about `val_fraction` of its documents to validation.

    `unit` is None where the paragraphs of passages are not looked at.
    """

    out: Path
    number: int
    task: Task
    reading: ReadOptions
    val_fraction: float
    append_eos: bool
    tokenizer_key: str
    fast: bool
    parse_special: bool
    sieve: Sieve
    unit: Unit | None = None

    @property
    def name(self) -> str:
        return f"{self.number:06d}"

    @cached_property
    def receipt(self) -> Path:
        """Named after all that decides the shards, so that a stale receipt is never trusted."""
        # A task that met no malformed record gives the same shards with or without skipping.
        reading = list(replace(self.reading, skip_malformed=False).settings.values())
        pieces = [(piece.source.key, piece.size, piece.start, piece.end) for piece in self.task]
        decisive = [pieces, reading, self.val_fraction, self.append_eos, self.tokenizer_key]
        key = fingerprint([*decisive, self.unit] if self.unit else decisive)
        return self.out / WORK / f"{self.name}-{key}.receipt"

    @property
    def paragraph_lists(self) -> ParagraphLists:
        return ParagraphLists(self.receipt)

    @property
    def is_superseded(self) -> bool:
        return self.unit == "passage" and (self.out / WORK / BY_PARAGRAPH).exists()

    def forget_if_damaged(self, *, read: bool) -> None:
        """A task whose shards are lost is done again. With `read`, their checksums count too."""
        with lock_on(self.out / WORK / f"{self.name}.lock"):
            if not self.receipt.exists():
                return
            if self.unit == "passage" and not self.paragraph_lists.exist:
                self.receipt.unlink()
                return
            shards = Receipt.model_validate_json(self.receipt.read_bytes()).shards
            for shard in chain.from_iterable(shards.values()):
                if problem := shard_problem(self.out, shard, read=read):
                    logger.warning("%s, so its task is done again", problem)
                    self.receipt.unlink()
                    return

    def run(self, vocabulary: Vocabulary, note: Callable[[int], None]) -> None:
        """Do the task unless it is done, and tell `note` the bytes of text read so far."""
        with lock_on(self.out / WORK / f"{self.name}.lock"):
            if self.receipt.exists() or self.is_superseded or (self.out / MANIFEST).exists():
                return
            is_fast = self.fast and not self.reading.wants_conversations
            try:
                encoder = fast_encoder(vocabulary.backend) if is_fast else vocabulary.backend
                receipt = self._write(vocabulary, encoder.encode, note)
            except NotFastError as reason:
                receipt = self._write(vocabulary, vocabulary.backend.encode, note)
                receipt.fallback = str(reason)
            for shard in receipt.shards["train"]:
                self.sieve.marks(shard)
            write_bytes(self.receipt, receipt.model_dump_json().encode())

    def _write(
        self, vocabulary: Vocabulary, encode: Encode, note: Callable[[int], None]
    ) -> Receipt:
        tokenizer = vocabulary.info
        writers = {split: _ShardWriter(self.out, f"{split}/{self.name}") for split in SPLITS}
        tally = Tally()
        unknown_tokens = 0
        bytes_read = 0
        template = ChatTemplate(vocabulary) if self.reading.wants_conversations else None
        eos_tokens = 1 if self.append_eos else 0
        with self.paragraph_lists.writing() if self.unit == "passage" else nullcontext() as lists:
            for records in batches(self._records(tally)):
                held_out = _content_draws(records) < self.val_fraction
                if self.unit == "paragraph":
                    records, held_out = divide_passages(records, held_out, self.val_fraction)
                if template is None:
                    documents = encode_records(
                        records, encode, tokenizer, append_eos=self.append_eos
                    )
                else:
                    documents, owners = self._answers(records, template, tokenizer, tally)
                    held_out = held_out[owners]
                self._refuse_masks(documents, tokenizer)
                if not bytes_read and template is None:
                    self._hint_at_spelled_eos(records, vocabulary, tally)
                unknown_tokens += _count_unknown(documents, tokenizer)
                has_text = documents.lengths > eos_tokens
                tally.skipped["records without tokens"] += int(np.count_nonzero(~has_text))
                training = has_text & ~held_out
                held_out &= has_text
                writers["train"].add(documents.select(training))
                writers["validation"].add(documents.select(held_out))
                if lists is not None:
                    lists.add(records, training=training, held_out=held_out)
                bytes_read += int(documents.text_bytes.sum())
                note(bytes_read)
        return Receipt(
            shards={split: writer.finish() for split, writer in writers.items()},
            skipped={what: count for what, count in tally.skipped.items() if count > 0},
            text_fields=sorted(tally.text_fields),
            unknown_tokens=unknown_tokens,
            notes=tally.notes,
        )

    def _records(self, tally: Tally) -> Iterator[Record]:
        for piece in self.task:
            has_passages = self.unit is not None and piece.source.format == "text"
            for record in read_task((piece,), self.reading, tally):
                if record.conversation and not self.reading.wants_conversations:
                    raise UserError(f"{piece.source.name} holds conversations; pass --layout chat")
                yield Passage._make(record) if has_passages else record

    def _answers(
        self,
        records: Sequence[Record],
        template: ChatTemplate,
        tokenizer: TokenizerInfo,
        tally: Tally,
    ) -> tuple[Documents, list[int]]:
        """Return a document for each answer, and the number of the record that each is from."""
        examples: list[Example] = []
        owners: list[int] = []
        numbers: list[int] = []
        sizes: list[int] = []
        for owner, (_, _, conversation) in enumerate(records):
            assert conversation is not None
            try:
                own = list(template.examples(conversation))
            except ValueError as error:
                start = conversation.messages[0]["content"][:60]
                place = f"{self.task[0].source.name} or a later file, the conversation {start!r}"
                tally.skip(place, error, self.reading)
                continue
            examples += own
            owners += [owner] * len(own)
            numbers += range(len(own))
            answers = (conversation.messages[place] for place in conversation.answers)
            sizes += [len("".join(texts_of(answer)).encode()) for answer in answers]
        parts = [part for example in examples for part in example]
        lengths = np.array([len(part) for part in parts], np.int64)
        documents = Documents(
            ids=np.fromiter(chain.from_iterable(parts), tokenizer.dtype),
            offsets=offsets_of(lengths)[::2],
            text_bytes=np.array(sizes, np.int64),
            prompt_lengths=lengths[::2],
            is_answer=np.tile(np.array([0, 1], np.uint8), len(examples)).repeat(lengths),
            answer_numbers=np.array(numbers, np.int64),
        )
        return documents, owners

    def _hint_at_spelled_eos(
        self, records: Sequence[Record], vocabulary: Vocabulary, tally: Tally
    ) -> None:
        usual = ADDED_SPELLINGS["eos"]
        for spelling in {vocabulary.special_tokens["eos_token"] or usual, usual}:
            can_be_parsed = spelling in vocabulary.backend.special
            if self.parse_special and can_be_parsed:
                continue
            if any(spelling.encode() in record.text for record in records):
                parse = ", and --parse-special reads it as the token" if can_be_parsed else ""
                tally.note(
                    "eos",
                    f"the text spells {spelling}, which is encoded as ordinary text. "
                    f"--separator '{spelling}' cuts plain text into documents there{parse}",
                )

    def _refuse_masks(self, documents: Documents, tokenizer: TokenizerInfo) -> None:
        if (documents.ids == tokenizer.mask_id).any():
            raise UserError(
                f"text in {self.task[0].source.name} or a file after it spells the mask "
                "token, which must never be data; drop --parse-special, or remove it"
            )


def _count_unknown(documents: Documents, tokenizer: TokenizerInfo) -> int:
    if tokenizer.unk_id is None or tokenizer.unk_id == tokenizer.eos_id:
        return 0
    return int(np.count_nonzero(documents.ids == tokenizer.unk_id))


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += record.size
        if size >= BATCH_BYTES or len(batch) >= BATCH_RECORDS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _content_draws(records: Sequence[Record]) -> np.ndarray:
    """Return a number in [0, 1) from each record's content, so that duplicates share a split."""
    digests = b"".join(hashlib.sha256(_split_key(each)).digest()[:4] for each in records)
    return np.frombuffer(digests, "<u4") / 2**32


def _split_key(record: Record) -> bytes:
    """Two answers to one question stay together, and so do two conversations that begin alike."""
    conversation = record.conversation
    if conversation is None:
        return record.prompt or record.text
    opening = conversation.messages[: conversation.answers[0]]
    asked = sum(len(each["content"]) for each in opening if each["role"] == "user")
    if asked < _GREETING_CHARACTERS:
        # A whole data set may begin with "Hi", so the next question decides too.
        opening = conversation.messages[: conversation.answers[:2][-1]]
    return "".join(f"{message['content']}\n" for message in opening).encode()


def encode_records(
    records: Sequence[Record], encode: Encode, tokenizer: TokenizerInfo, *, append_eos: bool
) -> Documents:
    parts = [part for text, prompt, _ in records for part in (prompt, text) if part]
    ids, lengths = encode_in_parts(parts, encode)
    ids = ids.astype(tokenizer.dtype)
    prompt_lengths = None
    if records[0].prompt is not None:
        prompt_lengths = lengths[::2]
        text_lengths = lengths[1::2]
        lengths = prompt_lengths + text_lengths
    if append_eos:
        ids = np.insert(ids, np.cumsum(lengths), tokenizer.eos)
        lengths = lengths + 1
    text_bytes = np.fromiter((len(record.text) for record in records), np.int64)
    return Documents(
        ids=ids, offsets=offsets_of(lengths), text_bytes=text_bytes, prompt_lengths=prompt_lengths
    )


class _ShardWriter:
    def __init__(self, out: Path, prefix: str) -> None:
        self._out = out
        self._prefix = prefix
        self._parts: list[Documents] = []
        self._tokens = 0
        self._written: list[ShardInfo] = []
        for left_by_an_earlier_attempt in out.glob(f"{prefix}-*.arrow"):
            left_by_an_earlier_attempt.unlink()

    def add(self, documents: Documents) -> None:
        self._parts.append(documents)
        self._tokens += len(documents.ids)
        if self._tokens >= SHARD_TOKENS:
            self.finish()

    def finish(self) -> list[ShardInfo]:
        if self._tokens:
            name = f"{self._prefix}-{len(self._written):05d}.arrow"
            shard = write_shard(self._out, name, Documents.join(self._parts))
            self._written.append(shard)
        self._parts = []
        self._tokens = 0
        return self._written
