"""Between the user's text and a row as training laid it out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.sources.conversations import is_conversation
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.data.layouts import FREE, Fixed, RowLayout
from pretrain.draws import Ints
from pretrain.network.config import NetworkConfig

_GAP = re.compile(r"<gap:(\d{1,7})>")


# A text, or a conversation as a list of {"role": ..., "content": ...}.
Prompt = str | Sequence[Mapping[str, str]]


def listed_prompts(prompt: Any) -> list[Prompt]:
    prompts = [prompt] if isinstance(prompt, str) or is_conversation(prompt) else prompt
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        prompts = [prompts]
    prompts = list(prompts)
    if not all(isinstance(each, str) or is_conversation(each) for each in prompts):
        raise UserError("a prompt is a text or a list of messages, each with a role and a content")
    return prompts


def checked_ids(ids: Any, network: NetworkConfig) -> Tensor:
    try:
        x = torch.as_tensor(ids.astype(np.int64) if isinstance(ids, np.ndarray) else ids)
    except (TypeError, ValueError, RuntimeError):
        raise UserError("pass a text, or rows of equally many ids") from None
    if x.ndim not in (1, 2) or not 0 < x.shape[-1] <= network.length or x.is_floating_point():
        raise UserError(f"pass one row or a batch of rows, of 1 to {network.length:,} ids each")
    if not ((x >= 0) & (x < network.vocab)).all():
        raise UserError(f"an id must lie from 0 to {network.vocab - 1:,}")
    return x.long()


def row_for(vocabulary: Vocabulary, rows: RowLayout, prompt: str, infill: str = "") -> Ints:
    """Return ids [L], with FREE where the sampler is to write.

    The `prompt` comes first, as plain text. `infill` follows, and each <gap:N> in it leaves N
    tokens free. So does the rest of the row.
    """
    if isinstance(rows, Fixed):
        return _grid(vocabulary, rows.length, prompt + infill)
    if rows.has_answers and not prompt:
        raise UserError("this model was trained on prompts; give one with --prompt")
    try:
        given = vocabulary.encode(prompt + rows.prompt_end).tolist()
        for index, part in enumerate(_GAP.split(infill)):
            is_gap = index % 2 == 1
            given += [FREE] * int(part) if is_gap else vocabulary.encode(part).tolist()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid UTF-8 text") from None
    room = rows.room - len(given)
    least_room = 0 if FREE in given else 1
    if room < least_room:
        raise UserError(
            f"the prompt leaves no room in the model's {rows.length} tokens; "
            f"shorten it by at least {least_room - room}"
        )
    return rows.open_row(given).ids


def _grid(vocabulary: Vocabulary, length: int, text: str) -> Ints:
    ids = vocabulary.encode(text).astype(np.int64) if text else np.full(length, FREE)
    if len(ids) != length:
        raise UserError(
            f"the prompt has {len(ids)} cells, not {length}; write _ for each blank one"
        )
    return np.where(ids == vocabulary.info.unk_id, FREE, ids)


def token_entropy(ids: Ints) -> float:
    """Return the entropy of one row's own token frequencies, in nats."""
    frequencies = np.unique(ids, return_counts=True)[1] / len(ids)
    return float(frequencies @ np.log(1 / frequencies))


def is_collapsed(entropy: float, data_entropy: float) -> bool:
    """Cooling a sound model to a temperature of 0.6 costs it about 8% of its entropy."""
    return entropy < 0.9 * data_entropy
