"""From the padded batches that transformers gives a model, to rows as training framed them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pretrain.data.layouts import (
    FILLER,
    FREE,
    GIVEN,
    LAYOUTS,
    PADDING,
    TEXT,
    Row,
    RowLayout,
    Unframed,
)
from pretrain.draws import Draws
from pretrain.network.config import Pattern
from pretrain.sampling.completion import Completion
from pretrain.sampling.process import PartialRows


class Framed(NamedTuple):
    """Rows of ids [B, L]. `places` [B, N] says where the caller's N columns lie in them."""

    ids: Tensor
    attended: Tensor
    to_predict: Tensor
    places: Tensor


def layout_of(config: Any) -> RowLayout:
    kind = LAYOUTS[config.layout] if config.is_framed else Unframed
    return kind(**config.row_layout)


def _texts(input_ids: Tensor, given: Tensor) -> list[list[int]]:
    return [ids[own].tolist() for ids, own in zip(input_ids, given, strict=True)]


def _opened(layout: RowLayout, ids: list[int]) -> int:
    """Count the tokens of the row's opening that the caller has put there already."""
    return len(layout.opening) if ids[: len(layout.opening)] == layout.opening else 0


def _places(given: Tensor, starts: Sequence[int]) -> Tensor:
    first = torch.tensor(starts, device=given.device)
    return first[:, None] + (given.cumsum(1) - 1).clamp(min=0)


def _ended(config: Any, prompt: list[int]) -> list[int]:
    """Add the newline that follows a prompt, as the tokenizer would have encoded the two."""
    newline = config.newline
    if newline is None or not prompt or prompt[-1] in newline["ending"]:
        return prompt
    if joined := newline["joined"].get(str(prompt[-1])):
        return [*prompt[:-1], joined]
    return [*prompt, *newline["ids"]]


def ended_prompts(config: Any, input_ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Return a causal model's prompts with their newlines, padded on the left, and their mask."""
    prompts = [input_ids.new_tensor(_ended(config, ids)) for ids in _texts(input_ids, given)]
    marks = [torch.ones_like(ids, dtype=torch.bool) for ids in prompts]
    return (
        pad_sequence(prompts, batch_first=True, padding_side="left"),
        pad_sequence(marks, batch_first=True, padding_side="left"),
    )


def spare_bos(config: Any, input_ids: Tensor, given: Tensor) -> Tensor:
    """Mark [B, N] a BOS before the tokenizer's own, such as lm-eval's rolling window adds."""
    layout = layout_of(config)
    is_bos = given & (input_ids == layout.bos) & bool(layout.opening)
    return is_bos & (given.cumsum(1) == 1) & F.pad(is_bos[:, 1:], (0, 1))


def reopened(config: Any, input_ids: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Give rows that were cut on the left, and their mask, a column for the BOS that some lost."""
    layout = layout_of(config)
    has_lost = given[:, :1] & (input_ids[:, :1] != layout.bos) & bool(layout.opening)
    if not has_lost.any():
        return input_ids, given
    return F.pad(input_ids, (1, 0), value=layout.bos), torch.cat([has_lost, given], dim=1)


def rows_to_fill(
    config: Any,
    layout: RowLayout,
    input_ids: Tensor,
    given: Tensor,
    new: int | None,
    draws: Draws,
    *,
    add_newline: bool,
    stops: Sequence[int],
) -> tuple[PartialRows, Tensor]:
    """Return a diffusion model's rows, and where `input_ids` and the `new` tokens lie in them.

    A token for which its row has no room has the place just past that row.
    """
    prompts = []
    starts = []
    for ids in _texts(input_ids, given):
        opened = _opened(layout, ids)
        if add_newline and config.mask_token_id not in ids:
            ids = _ended(config, ids)
        prompt = [FREE if token == config.mask_token_id else token for token in ids[opened:]]
        lead = layout.lead(prompt)
        starts.append(len(layout.opening) + len(lead) - opened)
        prompts.append(lead + prompt)
    ends = [len(layout.opening) + len(prompt) for prompt in prompts]
    pattern = Pattern(**config.network["pattern"])
    is_told_length = layout.has_padding and pattern.kind == "full"
    room = (layout.closed_room if is_told_length else layout.room) - max(map(len, prompts))
    count = room if new is None else new
    if not 0 <= count <= room and (pattern.kind == "full" or min(count, room - 1) < 0):
        raise ValueError(f"the model's {layout.length} positions leave room for {room} new tokens")
    if pattern.kind != "full":
        # Pipelines and servers ask for hundreds of tokens, as the most that they would take.
        count = min(layout.room if new is None else new, layout.room - min(map(len, prompts)))

    if is_told_length and new is not None:
        rows = [layout.row(prompt, [*[FREE] * new, layout.eos]) for prompt in prompts]
        x = np.array([row.ids for row in rows])
        attended = np.array([row.roles != PADDING for row in rows])
        partial_rows = PartialRows(x, free=x == FREE, attended=attended)
    else:
        completion = partial(Completion, layout, pattern, has_any_length=config.has_any_length)
        x = np.array([completion(prompt, count).next_row() for prompt in prompts])
        lengths = config.training["row_lengths"]
        partial_rows = PartialRows.of(x, draws, row_lengths=lengths, eos=layout.eos, stops=stops)
    device = input_ids.device
    of_new = torch.tensor(ends, device=device)[:, None] + torch.arange(count, device=device)
    of_new[of_new >= len(layout.opening) + layout.room] = layout.length
    return partial_rows, torch.cat([_places(given, starts), of_new], dim=1)


def rows_to_learn(config: Any, input_ids: Tensor, given: Tensor, labelled: Tensor) -> Framed:
    """Frame a diffusion model's rows, to predict what is `labelled` and an answer's end."""
    layout = layout_of(config)
    rows = []
    starts = []
    for ids, marks in zip(_texts(input_ids, given), _texts(labelled, given), strict=True):
        opened = _opened(layout, ids)
        starts.append(len(layout.opening) - opened)
        text = ids[opened:]
        if text[-1:] == [layout.eos]:
            text = text[:-1]
        roomy = replace(layout, length=max(layout.length, len(layout.opening) + len(text) + 1))
        row = roomy.closed_row(given=[], text=text)
        roles = np.where(marks[opened:], TEXT, GIVEN)
        row.roles[len(layout.opening) :][: len(roles)] = roles
        if layout.has_padding and config.network["pattern"]["kind"] == "blocks":
            # Such a model writes EOS up to the end of the text's last block.
            filler = 1 + -len(row.ids) % config.network["pattern"]["block_length"]
            row = Row(
                np.append(row.ids[:-1], np.full(filler, layout.eos)),
                np.append(row.roles[:-1], np.full(filler, FILLER)),
            )
        rows.append(row)

    def stacked(arrays: list[Any], padding: int) -> Tensor:
        tensors = [torch.from_numpy(array) for array in arrays]
        return pad_sequence(tensors, batch_first=True, padding_value=padding).to(input_ids.device)

    all_roles = stacked([row.roles for row in rows], PADDING)
    return Framed(
        ids=stacked([row.ids for row in rows], layout.pad),
        attended=all_roles != PADDING,
        to_predict=(all_roles == TEXT) | (all_roles == FILLER),
        places=_places(given, starts),
    )


class Texts:
    """Texts that `position_ids` has packed into rows. Each is run as a row of its own."""

    def __init__(self, places: list[Tensor], shape: torch.Size) -> None:
        self._places = pad_sequence(places, batch_first=True, padding_value=-1)
        self._shape = shape
        self.attended = self._places >= 0

    def apart(self, packed: Tensor) -> Tensor:
        return packed.flatten(0, 1)[self._places]

    def together(self, apart: Tensor) -> Tensor:
        packed = apart.new_zeros(self._shape.numel(), *apart.shape[2:])
        packed[self._places[self.attended]] = apart[self.attended]
        return packed.unflatten(0, self._shape)


def packed_texts(position_ids: Tensor | None, given: Tensor, *, has_table: bool) -> Texts | None:
    """A new text begins where `position_ids` starts again inside a row.

    None where each row is one text. Rotary positions are relative, so they may start anywhere.
    """
    if position_ids is None:
        return None
    texts = []
    flat = torch.arange(given.numel(), device=given.device).view_as(given)
    for numbers, places, own in zip(position_ids.expand_as(given), flat, given, strict=True):
        numbers = numbers[own]
        restarts = (numbers[1:] == 0).nonzero()[:, 0] + 1
        has_gap = ((numbers.diff() != 1) & (numbers[1:] != 0)).any()
        is_moved = has_table and numbers[:1].tolist() not in ([], [0], [int(own.long().argmax())])
        if has_gap or is_moved:
            raise ValueError("position_ids must count up by one, from 0 at each text's start")
        texts += places[own].tensor_split(restarts.tolist())
    return Texts(texts, given.shape) if len(texts) > len(given) else None
