"""The two tokenizer libraries behind one interface. Their ids are the authority."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from data_pipeline.shards import Array


class Encoded(NamedTuple):
    """The ids of several texts, end to end, and how many belong to each."""

    ids: Array
    lengths: Array

    @staticmethod
    def of(by_text: Sequence[Array]) -> "Encoded":
        return Encoded(np.concatenate(by_text), lengths=np.fromiter(map(len, by_text), np.int64))

    def by_text(self) -> list[Array]:
        return np.split(self.ids, np.cumsum(self.lengths)[:-1])


class TokenizersBackend:
    """A tokenizer.json: BPE, WordPiece, WordLevel or Unigram."""

    file = "tokenizer.json"

    def __init__(self, content: bytes, *, parse_special: bool = False) -> None:
        self.content = content
        self._parse_special = parse_special

    def __getstate__(self) -> dict[str, Any]:
        """With these, a worker builds only the encoder, and not the whole tokenizer as well."""
        kept = ("content", "_parse_special", "special", "encoding_json")
        return {name: getattr(self, name) for name in kept}

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_buffer(self.content)

    @cached_property
    def pieces(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    @cached_property
    def special(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @property
    def added(self) -> set[str]:
        """The tokens, special or not, that are found in a text before it is cut into pieces."""
        return {token.content for token in self._tokenizer.get_added_tokens_decoder().values()}

    @cached_property
    def declared(self) -> dict[str, int]:
        """The roles, such as "unk", that the tokenizer's own file assigns."""
        model = self._tokenizer.model
        if type(model).__name__ == "Unigram":
            unknown = json.loads(self.content)["model"]["unk_id"]
        else:
            spelling = getattr(model, "unk_token", None) or ""
            unknown = self.pieces.get(spelling)
        return {} if unknown is None else {"unk": unknown}

    @cached_property
    def encoding_json(self) -> str:
        """The tokenizer as it encodes a corpus: whole, deterministic, and adding nothing."""
        spec = json.loads(self.content)
        spec.update(truncation=None, padding=None, post_processor=None)
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        if not self._parse_special:
            _hide_special_tokens(spec)
        return json.dumps(spec)

    @cached_property
    def _encoder(self) -> Any:
        from tokenizers import Tokenizer

        return Tokenizer.from_str(self.encoding_json)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        encodings = self._encoder.encode_batch_fast(
            [text.decode() for text in texts], add_special_tokens=False
        )
        lengths = np.fromiter(map(len, encodings), np.int64)
        ids = chain.from_iterable(encoding.ids for encoding in encodings)
        return Encoded(np.fromiter(ids, np.uint32, count=int(lengths.sum())), lengths)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def hidden_spelling(special_id: int) -> str:
    """Unicode noncharacters around a number that no corpus has reason to hold."""
    return f"\ufdd0{special_id}:6f1c9d2b\ufdd1"


def _hide_special_tokens(spec: dict[str, Any]) -> None:
    """Respell each special token so that no text produces it, keeping every id.

    The library's own switch is not enough: it stops the search for added tokens, but a Unigram
    model has "</s>" and "<mask>" among its pieces and still matches them.
    """
    hidden = {}
    for token in spec.get("added_tokens", []):
        if token["special"]:
            spelling = hidden_spelling(token["id"])
            hidden[token["content"]] = spelling
            token.update(content=spelling, normalized=False)
    _respell_pieces(spec["model"], hidden)


def _respell_pieces(model: dict[str, Any], hidden: dict[str, str]) -> None:
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    for piece in hidden.keys() & model["vocab"].keys():
        model["vocab"][hidden[piece]] = model["vocab"].pop(piece)
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if "merges" in model:
        kept = []
        for merge in model["merges"]:
            left, right = merge.split(" ") if isinstance(merge, str) else merge
            if left not in hidden and right not in hidden and left + right not in hidden:
                kept.append([left, right])
        model["merges"] = kept


class SentencePieceBackend:
    """A SentencePiece model. The library never finds its control symbols in a text."""

    file = "tokenizer.model"

    def __init__(self, content: bytes, *, parse_special: bool = False) -> None:
        from sentencepiece import SentencePieceProcessor

        processor = SentencePieceProcessor(model_proto=content)
        self.content = content
        self._processor = processor
        self._parse_special = parse_special
        self.pieces = {processor.id_to_piece(index): index for index in range(len(processor))}
        self.special = {
            piece: index for piece, index in self.pieces.items() if processor.is_control(index)
        }
        ids = {
            "bos": processor.bos_id(),
            "eos": processor.eos_id(),
            "pad": processor.pad_id(),
            "unk": processor.unk_id(),
        }
        self.declared = {role: index for role, index in ids.items() if index >= 0}

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        return Encoded.of([np.array(self._ids(text), np.uint32) for text in texts])

    def _ids(self, text: bytes) -> list[int]:
        if not (self._parse_special and self.special):
            return list(self._processor.encode(text))
        spellings = "|".join(map(re.escape, sorted(self.special, key=len, reverse=True)))
        ids: list[int] = []
        for number, part in enumerate(re.split(f"({spellings})", text.decode())):
            ids += [self.special[part]] if number % 2 else self._processor.encode(part)
        return ids

    def decode(self, ids: list[int]) -> str:
        # The library drops control symbols, and a reader of samples wants to see them.
        text = ""
        start = 0
        for position, index in enumerate(ids):
            if self._processor.is_control(index):
                text += self._processor.decode(ids[start:position])
                text += self._processor.id_to_piece(index)
                start = position + 1
        return text + str(self._processor.decode(ids[start:]))


Backend = TokenizersBackend | SentencePieceBackend

PART_BYTES = 2**20
_CONTEXT_BYTES = 1024
_TRIES = 16
# Before whitespace or punctuation that follows neither. The last two are Chinese.
_CUT = re.compile(rb"(?<=[^\s.,;])(?=[\s.,;]|\xe3\x80[\x81\x82])")

Encode = Callable[[Sequence[bytes]], Encoded]


def encode_in_parts(texts: Sequence[bytes], encode: Encode) -> Encoded:
    """A tokenizer needs about a hundred bytes for each byte of a text, so a long one is cut."""
    if max(map(len, texts)) <= 2 * PART_BYTES:
        return encode(texts)
    by_text = ([encode([part]).ids for part in _parts(text, encode)] for text in texts)
    return Encoded.of([np.concatenate(parts) for parts in by_text])


def _parts(text: bytes, encode: Encode) -> Iterator[bytes]:
    """A stretch with no safe cut stays whole."""
    start = 0
    for near in range(PART_BYTES, len(text) - PART_BYTES, PART_BYTES):
        cuts = (found.end() for found in _CUT.finditer(text, near, near + PART_BYTES // 2))
        for cut in islice(cuts, _TRIES):
            if _changes_no_id(text, cut, encode):
                yield text[start:cut]
                start = cut
                break
    yield text[start:]


def _changes_no_id(text: bytes, cut: int, encode: Encode) -> bool:
    left = text[cut - _CONTEXT_BYTES : cut].decode(errors="ignore").encode()
    right = text[cut : cut + _CONTEXT_BYTES].decode(errors="ignore").encode()
    return np.array_equal(encode([left, right]).ids, encode([left + right]).ids)
