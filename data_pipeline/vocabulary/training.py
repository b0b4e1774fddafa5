"""Train a tokenizer on a corpus. Both kinds give text back exactly, with its whitespace."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal

from data_pipeline.errors import UserError, unknown
from data_pipeline.sources.records import ReadOptions, Source, Tally
from data_pipeline.sources.tasks import cut_into_tasks, read_task
from data_pipeline.splitting import find_inputs
from data_pipeline.vocabulary.backends import Backend, SentencePieceBackend, TokenizersBackend
from data_pipeline.vocabulary.loading import ADDED_SPELLINGS, Vocabulary, describe

SAMPLE_BYTES = 256 * 2**20
SMALLEST_VOCABULARY = 260
LARGEST_VOCABULARY = 2**22
SENTENCE_CHARACTERS = 4096
_LONG_RUN = re.compile(r"\S{128}|\s{128}")


def train_tokenizer(
    inputs: Sequence[str | Path],
    out: str | Path,
    *,
    vocab_size: int,
    kind: Literal["bpe", "sentencepiece"] = "bpe",
    reading: ReadOptions | None = None,
    sample_bytes: int = SAMPLE_BYTES,
    split_names: bool = True,
) -> Vocabulary:
    """Train on up to about `sample_bytes` of the inputs. The size includes EOS and the mask.

    With `split_names`, the files that a folder names as held out are left out.
    """
    trainers = {"bpe": _byte_level_bpe, "sentencepiece": _sentencepiece}
    if kind not in trainers:
        raise unknown("tokenizer kind", kind, trainers)
    if not SMALLEST_VOCABULARY <= vocab_size <= LARGEST_VOCABULARY:
        raise UserError(
            f"--vocab-size must lie between {SMALLEST_VOCABULARY} (the bytes and the special "
            f"tokens) and {LARGEST_VOCABULARY:,}, not {vocab_size}"
        )
    out = Path(out)
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; choose another --out")
    reading = reading or ReadOptions()
    found = find_inputs(inputs, reading, split_names=split_names)
    texts = list(_sample([*found.divided, *found.training], reading, sample_bytes))
    if not texts:
        raise UserError("the inputs hold no text to train a tokenizer on")
    backend = trainers[kind](texts, vocab_size)
    vocabulary = describe(backend, config={})
    out.mkdir(parents=True, exist_ok=True)
    vocabulary.save(out)
    return vocabulary


def _sample(sources: Sequence[Source], reading: ReadOptions, limit: int) -> Iterator[str]:
    """Yield the start of every task, so that the sample spans the corpus."""
    tasks = cut_into_tasks(sources, reading)
    tally = Tally()
    taken = 0
    for number, task in enumerate(tasks, start=1):
        allowance = limit * number / len(tasks)
        for record in read_task(task, reading, tally):
            if taken >= allowance:
                break
            text = (record.prompt or b"") + record.text
            taken += len(text)
            yield text.decode()
    tally.warn()


def _with_short_words(texts: Iterable[str]) -> Iterator[str]:
    """The trainer's time grows with the square of a word's length, and DNA is one word."""
    for text in texts:
        ends = [found.end() for found in _LONG_RUN.finditer(text)]
        for start, end in pairwise([0, *ends, len(text)]):
            yield text[start:end]


def _byte_level_bpe(texts: Iterable[str], vocab_size: int) -> Backend:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(ADDED_SPELLINGS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_with_short_words(texts), trainer)
    return TokenizersBackend(tokenizer.to_str().encode())


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for line in text.split("\n"):
            for start in range(0, len(line), SENTENCE_CHARACTERS):
                yield line[start : start + SENTENCE_CHARACTERS]


def _sentencepiece(texts: Iterable[str], vocab_size: int) -> Backend:
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=_sentences(texts),
            model_writer=model,
            model_type="bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            max_sentence_length=4 * SENTENCE_CHARACTERS,  # In bytes.
            bos_id=-1,
            eos_id=1,
            control_symbols=[ADDED_SPELLINGS["mask"]],
            # The defaults would fold newlines, tabs and runs of spaces into one space.
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            allow_whitespace_only_pieces=True,
            byte_fallback=True,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2]
        raise UserError(f"SentencePiece cannot train {vocab_size} pieces: {reason}") from None
    return SentencePieceBackend(model.getvalue())
