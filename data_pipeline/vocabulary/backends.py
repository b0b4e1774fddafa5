"""The two tokenizer libraries behind one interface. Their ids are the authority."""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import numpy as np

from data_pipeline.shards import Array


class Encoded(NamedTuple):
    """The ids of several texts, end to end, and how many belong to each."""

    ids: Array
    lengths: Array


class Backend(Protocol):
    file: str
    content: bytes
    pieces: dict[str, int]
    special: dict[str, int]
    declared: dict[str, int]

    def encode(self, texts: Sequence[bytes]) -> Encoded: ...

    def decode(self, ids: list[int]) -> str: ...


class TokenizersBackend:
    """A tokenizer.json: BPE, WordPiece, WordLevel or Unigram."""

    file = "tokenizer.json"

    def __init__(self, content: bytes, *, parse_special: bool = False) -> None:
        from tokenizers import Tokenizer

        self.content = content
        self._parse_special = parse_special
        self._tokenizer = Tokenizer.from_buffer(content)
        self.pieces: dict[str, int] = self._tokenizer.get_vocab()
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {token.content: index for index, token in added.items() if token.special}
        model = json.loads(content)["model"]
        unknown = model.get("unk_id", self.pieces.get(model.get("unk_token") or ""))
        self.declared = {} if unknown is None else {"unk": unknown}

    @cached_property
    def encoding_json(self) -> str:
        """The tokenizer as it encodes a corpus: whole, deterministic, and adding nothing."""
        spec = json.loads(self._tokenizer.to_str())
        spec.update(truncation=None, padding=None, post_processor=None)
        if "dropout" in spec["model"]:
            spec["model"]["dropout"] = None
        if not self._parse_special:
            _hide_special_tokens(spec, self.declared.get("unk"))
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
        return Encoded(np.fromiter(ids, np.uint32, int(lengths.sum())), lengths)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


def _hide_special_tokens(spec: dict[str, Any], unknown_id: int | None) -> None:
    """Respell each special token so that no text produces it, keeping every id.

    The library's own switch is not enough: it stops the search for added tokens, but a Unigram
    model has "</s>" and "<mask>" among its pieces and still matches them.
    """
    hidden = {}
    for token in spec["added_tokens"]:
        if token["special"]:
            # Unicode noncharacters around a number that no corpus has reason to hold.
            spelling = f"\ufdd0{token['id']}:6f1c9d2b\ufdd1"
            hidden[token["content"]] = spelling
            token.update(content=spelling, normalized=False)
    model = spec["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    model["vocab"] = {hidden.get(piece, piece): index for piece, index in model["vocab"].items()}
    if unknown_id is not None:
        model["unk_token"] = hidden.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if hidden.keys().isdisjoint([*pair, "".join(pair)])
        ]


class SentencePieceBackend:
    """A SentencePiece model. Its control symbols never match text."""

    file = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.content = content
        self._processor = processor = SentencePieceProcessor(model_proto=content)
        self.pieces = {processor.id_to_piece(index): index for index in range(len(processor))}
        self.special = {
            piece: index for piece, index in self.pieces.items() if processor.is_control(index)
        }
        ids = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "pad", "unk")}
        self.declared = {role: index for role, index in ids.items() if index >= 0}

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        rows = [np.array(self._processor.encode(text), np.uint32) for text in texts]
        return Encoded(np.concatenate(rows), np.fromiter(map(len, rows), np.int64))

    def decode(self, ids: list[int]) -> str:
        # The library drops control symbols, and a reader of samples wants to see them.
        text, start = "", 0
        for position, index in enumerate(ids):
            if self._processor.is_control(index):
                text += self._processor.decode(ids[start:position])
                text += self._processor.id_to_piece(index)
                start = position + 1
        return text + str(self._processor.decode(ids[start:]))
