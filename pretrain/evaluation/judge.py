"""A causal language model that scores generated text."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_pipeline.errors import UserError


class Judge:
    """It computes in float32. Padding follows a text, so no token of the text can see it."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name)
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot load the judge {name!r} ({str(error).strip().splitlines()[0]}); pass "
                "--judge with a causal model's hub name, or with a local folder"
            ) from None
        # transformers loads BERT here too, and it would see the tokens that it is to predict.
        is_decoder = getattr(model.config, "is_decoder", True)
        if hasattr(model.config, "type_vocab_size") and not is_decoder:
            raise UserError(
                f"the judge {name!r} is not a causal model; pass one, such as gpt2-large"
            )
        self._model = model.to(device).eval()
        self._device = device
        self._context = getattr(model.config, "max_position_embeddings", None) or 2**31

    def _ids(self, text: str, length: int) -> list[int]:
        most = min(length, self._context)
        ids: list[int] = self._tokenizer(text, truncation=True, max_length=most)["input_ids"]
        eos = self._tokenizer.eos_token_id
        # Padding with EOS would score one of them, if the text has none of its own.
        if eos is not None and eos not in ids and len(ids) < most:
            ids.append(eos)
        return ids

    def _padded(self, rows: Sequence[list[int]]) -> Tensor:
        tensors = [torch.tensor(row or [0]) for row in rows]
        return pad_sequence(tensors, batch_first=True).to(self._device)

    def score(self, text: str, length: int) -> tuple[float, int]:
        return self.scores([text], length)[0]

    @torch.no_grad()
    def scores(self, texts: Sequence[str], length: int) -> list[tuple[float, int]]:
        """The summed NLL and the count of targets: all after the first, but only a first EOS."""
        rows = [self._ids(text, length) for text in texts]
        ids = self._padded(rows)
        all_logits = self._model(ids, attention_mask=torch.ones_like(ids)).logits
        eos = -1 if self._tokenizer.eos_token_id is None else self._tokenizer.eos_token_id
        scores = []
        for row, padded, logits in zip(rows, ids, all_logits, strict=True):
            own = padded[: len(row)]
            is_eos = own == eos
            counted = (~is_eos | (is_eos.cumsum(0) == 1))[1:]
            targets = own[1:]
            losses = F.cross_entropy(logits[: len(targets)], targets, reduction="none")
            scores.append((float(losses[counted].double().sum()), int(counted.sum())))
        return scores

    @torch.no_grad()
    def features(self, texts: Sequence[str], length: int) -> list[list[float]]:
        """The last layer's state at each text's last token, which is what MAUVE clusters."""
        rows = [self._ids(text, length) for text in texts]
        ids = self._padded(rows)
        states = self._model.base_model(ids, attention_mask=torch.ones_like(ids)).last_hidden_state
        return [own[len(row) - 1].tolist() for own, row in zip(states, rows, strict=True)]
