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
    """This process's encoder. It is replaced now and then, since its cache of words only grows."""
    global _current
    if _current is None or _current.reference is not reference or _current.bytes_seen > WORN_BYTES:
        _current = FastEncoder(reference)
    return _current


class FastEncoder:
    def __init__(self, reference: Backend) -> None:
        self.reference, self.bytes_seen = reference, 0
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
        if not all(self._agreement(_PROBES)):
            raise NotFastError(_MISMATCH)

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        """Encode, and compare one text of the batch with the reference."""
        self.bytes_seen += sum(map(len, texts))
        disputed = self._disputed_characters(texts)
        if disputed is not None:
            encoders = (
                self.reference.encode if disputed.search(t) else self._unchecked for t in texts
            )
            parts = [encode([text]) for encode, text in zip(encoders, texts, strict=True)]
            return Encoded(*map(np.concatenate, zip(*parts, strict=True)))
        ids, lengths = self._unchecked(texts)
        middle, offsets = len(texts) // 2, offsets_of(lengths)
        text, got = texts[middle], ids[offsets[middle] : offsets[middle + 1]]
        if len(text) > CHECKED_BYTES:
            text = text[:CHECKED_BYTES].decode(errors="ignore").encode()
            got = self._unchecked([text]).ids
        if not np.array_equal(got, self.reference.encode([text]).ids):
            raise NotFastError(_MISMATCH)
        return Encoded(ids, lengths)

    def _unchecked(self, texts: Sequence[bytes]) -> Encoded:
        layout = self._fast.encode_batch(list(texts), parallel=False).layout
        offsets = np.asarray(layout.offsets)
        return Encoded(np.asarray(layout.content.data)[offsets[0] : offsets[-1]], np.diff(offsets))

    def _agreement(self, texts: Sequence[bytes]) -> list[bool]:
        both = (encode(texts) for encode in (self._unchecked, self.reference.encode))
        rows = (np.split(ids, np.cumsum(lengths)[:-1]) for ids, lengths in both)
        return list(map(np.array_equal, *rows))

    def _disputed_characters(self, texts: Sequence[bytes]) -> re.Pattern[bytes] | None:
        """Finds the batch's characters on which the two disagree. Each is tried when first met.

        The libraries follow different versions of Unicode, so a new letter is a letter to only
        one of them. Such text is too rare for a sample to find.
        """
        joined = b"".join([*texts, bytes(7)])
        # Eight bytes at a time, to pass over ASCII quickly.
        words = np.frombuffer(joined, np.uint64, len(joined) // 8)
        raw = words[words & np.uint64(0x8080808080808080) != 0].view(np.uint8)
        characters = set(raw[raw >= 0x80].tobytes().decode())
        if new := list(characters - self._met):
            agreed = self._agreement([f"a{c}'s 1{c}1 {c} \n{c}.".encode() for c in new])
            self._disputed.update(c for c, same in zip(new, agreed, strict=True) if not same)
            self._met.update(new)
        found = characters & self._disputed
        return re.compile("|".join(found).encode()) if found else None
