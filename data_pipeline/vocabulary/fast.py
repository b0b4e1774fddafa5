"""gigatoken as a faster way to the reference tokenizer's ids, checked against it as it runs."""

import re
from collections.abc import Sequence

import numpy as np

from data_pipeline.shards import offsets_of
from data_pipeline.vocabulary.backends import Backend, Encoded, TokenizersBackend

CHECKED_BYTES = 2048
WORN_BYTES = 2**27
_MISMATCH = "gigatoken's ids differ from the reference tokenizer's"
_PROBES = [
    text.encode()
    for text in (
        "They'll say it's 1234567.89, WON'T they?",
        "  def f(x):\n\t\treturn x  \n\n\n    \r\nend ",
        "nai\u0308ve caf\u00e9 \ufb01n \u00a0\u2003 \u4e2d\u6587 \u0645\u0646 \U0001f642\u200d",
        "a<|endoftext|>b <s> </s> [MASK] <mask> <|mask|> <unk> \u2581x",
    )
]


class NotFastError(Exception):
    """The fast encoder cannot be used, or gave other ids than the reference."""


_current: "FastEncoder | None" = None


def fast_encoder(reference: Backend) -> "FastEncoder":
    """Return this process's encoder. It is replaced at times, as its cache of words only grows."""
    global _current
    if _current is None or _current.reference is not reference or _current.bytes_seen > WORN_BYTES:
        _current = FastEncoder(reference)
    return _current


class FastEncoder:
    def __init__(self, reference: Backend) -> None:
        self.reference = reference
        self.bytes_seen = 0
        try:
            import gigatoken
        except ImportError:
            raise NotFastError("gigatoken is not installed") from None
        try:
            if isinstance(reference, TokenizersBackend):
                self._fast = gigatoken.Tokenizer.from_json(reference.encoding_json)
            else:
                self._fast = gigatoken.Tokenizer.from_sentencepiece(reference.content)
        except (ValueError, RuntimeError, NotImplementedError):
            raise NotFastError("gigatoken does not support this tokenizer") from None
        self._met: set[str] = set()
        self._disputed: set[str] = set()
        # gigatoken finds a SentencePiece model's control symbols in a text, and the reference does
        # so only on request. Such texts go to the reference.
        self._spelled = [] if isinstance(reference, TokenizersBackend) else list(reference.special)
        if not all(self._agreement([probe for probe in _PROBES if not self._spelled_in([probe])])):
            raise NotFastError(_MISMATCH)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        """Encode, and compare one text of the batch with the reference."""
        self.bytes_seen += sum(map(len, texts))
        disputed = self._disputed_characters(texts)
        if disputed is not None:
            return self._encode_one_by_one(texts, disputed)
        encoded = self._unchecked(texts)
        self._check_middle_text(texts, encoded)
        return encoded

    def _encode_one_by_one(self, texts: Sequence[bytes], disputed: re.Pattern[bytes]) -> Encoded:
        """The reference takes the texts that hold a disputed character."""
        by_text = []
        for text in texts:
            encode = self.reference.encode if disputed.search(text) else self._unchecked
            by_text.append(encode([text]).ids)
        return Encoded.of(by_text)

    def _check_middle_text(self, texts: Sequence[bytes], encoded: Encoded) -> None:
        middle = len(texts) // 2
        text = texts[middle]
        if len(text) > CHECKED_BYTES:
            text = text[:CHECKED_BYTES].decode(errors="ignore").encode()
            got = self._unchecked([text]).ids
        else:
            offsets = offsets_of(encoded.lengths)
            got = encoded.ids[offsets[middle] : offsets[middle + 1]]
        if not np.array_equal(got, self.reference.encode([text]).ids):
            raise NotFastError(_MISMATCH)

    def _unchecked(self, texts: Sequence[bytes]) -> Encoded:
        layout = self._fast.encode_batch(list(texts), parallel=False).layout
        offsets = np.asarray(layout.offsets)
        ids = np.asarray(layout.content.data)[offsets[0] : offsets[-1]]
        return Encoded(ids=ids, lengths=np.diff(offsets))

    def _agreement(self, texts: Sequence[bytes]) -> list[bool]:
        fast = self._unchecked(texts).by_text()
        reference = self.reference.encode(texts).by_text()
        return [np.array_equal(*pair) for pair in zip(fast, reference, strict=True)]

    def _disputed_characters(self, texts: Sequence[bytes]) -> re.Pattern[bytes] | None:
        """Match the batch's characters on which the two disagree. Each is tried when first met.

        The libraries follow different versions of Unicode, so a new letter is a letter to only
        one of them. Such text is too rare for a sample to find.
        """
        characters = _beyond_ascii(texts)
        new = list(characters - self._met)
        if new:
            probes = [f"a{c}'s 1{c}1 {c} \n{c}.".encode() for c in new]
            for character, agreed in zip(new, self._agreement(probes), strict=True):
                if not agreed:
                    self._disputed.add(character)
            self._met.update(new)
        found = (characters & self._disputed) | self._spelled_in(texts)
        if not found:
            return None
        return re.compile("|".join(map(re.escape, found)).encode())

    def _spelled_in(self, texts: Sequence[bytes]) -> set[str]:
        joined = b"".join(texts) if self._spelled else b""
        return {spelling for spelling in self._spelled if spelling.encode() in joined}


def _beyond_ascii(texts: Sequence[bytes]) -> set[str]:
    text = b"".join(texts).translate(None, delete=bytes(range(128))).decode()
    code_points = np.frombuffer(text.encode("utf-32-le"), "<u4")
    present = np.flatnonzero(np.bincount(code_points))
    return set(map(chr, present))
