"""gigatoken as a faster way to the reference tokenizer's ids, checked against it as it runs."""

from collections.abc import Sequence

import numpy as np

from data_pipeline.shards import offsets_of
from data_pipeline.vocabulary.backends import Backend, Encoded, TokenizersBackend

CHECKED_BYTES = 4096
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


class FastEncoder:
    def __init__(self, reference: Backend) -> None:
        self._reference = reference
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
        for probe in _PROBES:
            self.encode([probe])

    def encode(self, texts: Sequence[bytes]) -> Encoded:
        """Encode, and compare a sample with the reference: the middle text and a non-ASCII one."""
        layout = self._fast.encode_batch(list(texts), parallel=False).layout
        offsets = np.asarray(layout.offsets)
        ids = np.asarray(layout.content.data)[offsets[0] : offsets[-1]]
        lengths = np.diff(offsets)
        offsets = offsets_of(lengths)
        unusual = next((index for index, text in enumerate(texts) if not text.isascii()), 0)
        for index in {len(texts) // 2, unusual}:
            text, got = texts[index], ids[offsets[index] : offsets[index + 1]]
            if len(text) > CHECKED_BYTES:
                text = text[:CHECKED_BYTES].decode(errors="ignore").encode()
                got = self._fast.encode(text)
            if not np.array_equal(got, self._reference.encode([text]).ids):
                raise NotFastError("gigatoken's ids differ from the reference tokenizer's")
        return Encoded(ids, lengths)
