"""A SentencePiece model as a transformers tokenizer, with the library's own ids and text."""

from itertools import groupby
from typing import Any

from transformers.tokenization_utils_sentencepiece import SentencePieceBackend


class DlmSentencePieceTokenizer(SentencePieceBackend):
    def __init__(self, add_bos_token: bool = False, **settings: Any) -> None:
        settings["special_tokens_pattern"] = "bos" if add_bos_token else "none"
        super().__init__(add_bos_token=add_bos_token, **settings)

    def _convert_id_to_token(self, index: int) -> str:
        """A table that was padded has more rows than there are pieces."""
        return self.sp_model.id_to_piece(index) if index < self.vocab_size else ""

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """The base class would leave a byte's piece, such as a newline's, as <0x0A>."""
        added = self.added_tokens_encoder
        runs = groupby(tokens, key=lambda token: token in added)
        return "".join(
            "".join(run) if is_added else self.sp_model.decode(list(run)) for is_added, run in runs
        )
