"""A causal language model that scores generated text."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from data_pipeline.errors import UserError
from data_pipeline.shards import checksum
from data_pipeline.stored import fingerprint
from pretrain.data.batches import opening_id
from pretrain.formats.model_folder import find_model, is_our_model
from pretrain.importing.folder import import_model
from pretrain.importing.own_export import is_export
from pretrain.model import load
from pretrain.network.attention import attention_for_any_shape
from pretrain.network.inputs import Inputs

# Of a transformers model's weights, settings and tokenizer.
_MODEL_SUFFIXES = (".safetensors", ".bin", ".json", ".txt", ".model")


class Judge(ABC):
    """A judge computes in float32. Padding follows a text, so no token of the text sees it.

    `name` goes into a result's protocol.
    """

    name: str
    _eos: int | None
    _device: torch.device

    @abstractmethod
    def _ids(self, text: str, length: int) -> list[int]:
        """Encode the text, in at most `length` ids."""

    @abstractmethod
    def _logits(self, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def _states(self, ids: Tensor) -> Tensor: ...

    def _padded(self, rows: Sequence[list[int]]) -> Tensor:
        tensors = [torch.tensor(row or [0]) for row in rows]
        return pad_sequence(tensors, batch_first=True).to(self._device)

    @torch.no_grad()
    def scores(self, texts: Sequence[str], length: int) -> list[tuple[float, int]]:
        """Sum and count each text's NLLs: of all tokens after the first, but only one EOS."""
        rows = [self._ids(text, length) for text in texts]
        ids = self._padded(rows)
        all_logits = self._logits(ids)
        eos = -1 if self._eos is None else self._eos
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
        """Return the last layer's state at each text's last token, which MAUVE clusters."""
        rows = [self._ids(text, length) for text in texts]
        ids = self._padded(rows)
        states = self._states(ids)
        return [own[len(row) - 1].tolist() for own, row in zip(states, rows, strict=True)]


def load_judge(name: str, device: torch.device) -> Judge:
    """Load one of our runs or its export, or else a transformers model. No model's code is run."""
    if is_our_model(Path(name)):
        return RunJudge(Path(name), device)
    if is_export(Path(name)):
        with TemporaryDirectory() as scratch:
            import_model(name, Path(scratch, "model"))
            return RunJudge(Path(scratch, "model"), device)
    return HubJudge(name, device)


def judge_files(name: str) -> str | None:
    """Return a fingerprint of a judge's folder, or None for a name on the hub."""
    folder = Path(name)
    if not folder.is_dir():
        return None
    if is_our_model(folder):
        return find_model(folder)[1].weights_sha256
    files = [file for file in sorted(folder.iterdir()) if file.suffix in _MODEL_SUFFIXES]
    return fingerprint({file.name: checksum(file) for file in files if file.is_file()})


class HubJudge(Judge):
    """A transformers model. From a folder, it is named by its files too, which may change."""

    def __init__(self, name: str, device: torch.device) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer
        from transformers.utils import logging

        logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model = AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot load the judge {name!r} ({str(error).strip().splitlines()[0]}); pass "
                "--judge with a causal model's hub name or folder, or with an `ar` run"
            ) from None
        # transformers loads BERT here too, and it would see the tokens that it is to predict.
        is_decoder = getattr(model.config, "is_decoder", True)
        if hasattr(model.config, "type_vocab_size") and not is_decoder:
            raise UserError(
                f"the judge {name!r} is not a causal model; pass one, such as gpt2-large"
            )
        files = judge_files(name)
        self.name = name if files is None else f"{name} {files[:12]}"
        self._eos = self._tokenizer.eos_token_id
        self._device = device
        self._model = model.to(device).eval()
        self._context = getattr(model.config, "max_position_embeddings", None) or 2**31

    def _ids(self, text: str, length: int) -> list[int]:
        most = min(length, self._context)
        ids: list[int] = self._tokenizer(text, truncation=True, max_length=most)["input_ids"]
        # Padding with EOS would score one of them, if the text has none of its own.
        if self._eos is not None and self._eos not in ids and len(ids) < most:
            ids.append(self._eos)
        return ids

    @attention_for_any_shape()
    def _logits(self, ids: Tensor) -> Tensor:
        return self._model(ids, attention_mask=torch.ones_like(ids)).logits

    @attention_for_any_shape()
    def _states(self, ids: Tensor) -> Tensor:
        outputs = self._model.base_model(ids, attention_mask=torch.ones_like(ids))
        return outputs.last_hidden_state


class RunJudge(Judge):
    """An `ar` run. Its weights name it, so results compare wherever its folder lies."""

    def __init__(self, run: Path, device: torch.device) -> None:
        if find_model(run)[1].needed_code:
            raise UserError(f"the judge {run} needs another package's code; pass a plain run of ar")
        self._model = load(run, device)
        self._vocabulary = self._model.vocabulary
        config = self._model.config
        if not self._model.config.network.causal or config.layout not in ("packed", "padded"):
            raise UserError(
                f"the judge {config.imported_from or run} is not a causal model of free text; "
                "pass a run of the recipe ar"
            )
        self.name = f"ar run {config.weights_sha256[:12]}"
        self._eos = config.tokenizer.eos
        self._device = device

    def _ids(self, text: str, length: int) -> list[int]:
        """Encode as training does, with BOS, but leave out the position of the closing EOS."""
        config = self._model.config
        vocabulary = self._vocabulary
        opening = opening_id(config.tokenizer)
        eos = config.tokenizer.eos
        documents = text.removeprefix(vocabulary.decode([opening])).split(vocabulary.decode([eos]))
        ids = [opening]
        for document in documents:
            ids += [*vocabulary.encode(document).tolist(), eos]
        # The text may stop anywhere, so no EOS of our own follows its last part.
        ids.pop()
        return ids[: min(length, config.length - 1)]

    def _logits(self, ids: Tensor) -> Tensor:
        return self._model.network.output.logits(self._states(ids))

    def _states(self, ids: Tensor) -> Tensor:
        return self._model.network(Inputs(ids), loops=self._model.config.loops)
