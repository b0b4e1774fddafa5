"""Between the user's text and a row as training laid it out."""

import re

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.vocabulary.loading import Vocabulary
from pretrain.draws import Ints
from pretrain.layouts import FREE, Fixed, RowLayout

_GAP = re.compile(r"<gap:(\d{1,7})>")


def row_for(vocabulary: Vocabulary, rows: RowLayout, prompt: str, infill: str = "") -> Ints:
    """Ids [L], with FREE where the sampler is to write.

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
    """The entropy of one row's own token frequencies, in nats."""
    frequencies = np.unique(ids, return_counts=True)[1] / len(ids)
    return float(frequencies @ np.log(1 / frequencies))


def is_collapsed(entropy: float, data_entropy: float) -> bool:
    """Cooling a sound model to a temperature of 0.6 costs it about 8% of its entropy."""
    return entropy < 0.9 * data_entropy
