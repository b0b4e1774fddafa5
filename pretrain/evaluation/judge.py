"""A causal language model that scores generated text."""

import numpy as np
import torch
from numpy.typing import NDArray

from data_pipeline.errors import UserError


class Judge:
    """Each text is run alone, so that neither padding nor batch size can change its score."""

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
        if not getattr(model.config, "is_decoder", True) and hasattr(
            model.config, "type_vocab_size"
        ):
            raise UserError(
                f"the judge {name!r} is not a causal model; pass one, such as gpt2-large"
            )
        self._model, self._device = model.to(device).eval(), device
        self._context = getattr(model.config, "max_position_embeddings", None) or 2**31

    def _ids(self, text: str, length: int) -> list[int]:
        most = min(length, self._context)
        ids: list[int] = self._tokenizer(text, truncation=True, max_length=most)["input_ids"]
        eos = self._tokenizer.eos_token_id
        # Padding with EOS would score one of them, if the text has none of its own.
        return [*ids, eos] if eos is not None and eos not in ids and len(ids) < most else ids

    @torch.no_grad()
    def score(self, text: str, length: int) -> tuple[float, int]:
        """The summed NLL and the count of targets: all after the first, but only a first EOS."""
        ids = torch.tensor(self._ids(text, length), device=self._device)
        if len(ids) < 2:
            return 0.0, 0
        is_eos = ids == (
            -1 if self._tokenizer.eos_token_id is None else self._tokenizer.eos_token_id
        )
        counted = (~is_eos | (is_eos.cumsum(0) == 1))[1:]
        logits = self._model(ids[None]).logits[0, :-1]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        return float(losses[counted].double().sum()), int(counted.sum())

    @torch.no_grad()
    def features(self, text: str, length: int) -> NDArray[np.float32]:
        """The last layer's state at the last token, which is what MAUVE clusters."""
        ids = torch.tensor([self._ids(text, length)], device=self._device)
        return self._model.base_model(ids).last_hidden_state[0, -1].cpu().numpy()
