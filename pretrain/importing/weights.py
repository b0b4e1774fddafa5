"""A source's tensors: their names, their shapes, and the file that they go into."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from data_pipeline.errors import UserError
from data_pipeline.stored import flush_to_disk
from data_pipeline.vocabulary.loading import Vocabulary

Weights = dict[str, Tensor]
# Each tensor as the pieces that give it when they are stacked. Stacking would copy a mapped file.
Pieces = dict[str, list[Tensor]]

STORED_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
}
_TABLES = ("embedding.weight", "output.weight", "output.bias")
_ROWS_AT_ONCE = 4096


def renamed(weights: Mapping[str, Tensor], rules: Mapping[str, str | None]) -> Weights:
    """Each rule is a pattern for a whole name, and its replacement. None drops the tensor."""
    placed = {}
    unplaced = []
    for name, tensor in weights.items():
        pattern = next((pattern for pattern in rules if re.fullmatch(pattern, name)), None)
        if pattern is None or not isinstance(tensor, Tensor):
            unplaced.append(name)
        elif (replacement := rules[pattern]) is not None:
            placed[re.sub(f"^{pattern}$", replacement, name)] = tensor
    if unplaced:
        more = f", and {len(unplaced) - 5} more" if len(unplaced) > 5 else ""
        raise UserError(f"there is no place for the tensors {', '.join(unplaced[:5])}{more}")
    return placed


def shape_of(weights: Weights, name: str) -> torch.Size:
    """Return the shape of a tensor that must be a matrix."""
    if name not in weights:
        raise UserError(f"the tensor {name} is missing")
    if weights[name].ndim != 2 or not weights[name].numel():
        raise UserError(f"the tensor {name} is not a matrix; a ZeRO-3 run must gather its weights")
    return weights[name].shape


def count_layers(weights: Weights) -> int:
    return len({name.split(".")[1] for name in weights if name.startswith("blocks.")})


def without_padding(weights: Weights, tokens: int) -> Weights:
    """Cut off the tables' spare rows, which no token has, if they are few."""
    spare = len(weights["embedding.weight"]) - tokens
    if not 0 < spare <= max(128, tokens // 32):
        return weights
    return weights | {name: weights[name][:tokens] for name in _TABLES if name in weights}


def with_one_table(weights: Weights) -> Weights:
    """Keep one of a source's tied tables. safetensors may have stored either name."""
    if "output.weight" not in weights:
        return weights
    weights = dict(weights)
    table = weights.pop("output.weight")
    if not torch.equal(weights.setdefault("embedding.weight", table), table):
        raise UserError(
            "its lm_head.weight is not its input table, though its config ties them; "
            "set tie_word_embeddings to false there if it was trained so"
        )
    return weights


def whole(weights: Weights) -> Pieces:
    return {name: [tensor] for name, tensor in weights.items()}


def fitted_to(
    vocabulary: Vocabulary, weights: Weights, *, has_learned_mask: bool = False
) -> Pieces:
    """Cut a model's spare rows off, and add a row for the mask if that is new.

    The mask starts as the average token. Its logit is removed, so it changes no prediction.
    """
    tokens = max(vocabulary.backend.pieces.values()) + 1
    weights = without_padding(weights, vocabulary.info.vocab_size if has_learned_mask else tokens)
    pieces = whole(weights)
    if vocabulary.info.mask_id == len(weights["embedding.weight"]):
        for name in weights.keys() & _TABLES:
            table = weights[name]
            sums = [rows.float().sum(0) for rows in table.split(_ROWS_AT_ONCE)]
            pieces[name].append((torch.stack(sums).sum(0) / len(table))[None].to(table.dtype))
    return pieces


def stacked_shape(pieces: list[Tensor]) -> tuple[int, ...]:
    first = pieces[0]
    if any((each.shape[1:], each.dtype) != (first.shape[1:], first.dtype) for each in pieces):
        raise UserError("tensors that belong together have different widths or types")
    return (sum(map(len, pieces)), *first.shape[1:]) if first.ndim else ()


def write_pieces(path: Path, weights: Pieces) -> None:
    """Write safetensors piece by piece. The library's writer needs every tensor in memory."""
    # In the library's order, so that equal weights have one checksum.
    names = sorted(
        weights, key=lambda name: (list(STORED_TYPES).index(weights[name][0].dtype), name)
    )
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        pieces = weights[name]
        start, end = end, end + sum(piece.nbytes for piece in pieces)
        dtype = STORED_TYPES[pieces[0].dtype]
        header[name] = {
            "dtype": dtype,
            "shape": stacked_shape(pieces),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in weights[name]:
                file.write(piece.detach().contiguous().view(torch.uint8).numpy().data)
    flush_to_disk(path)
