"""A source's tensors: giving them our names, and reading the network's shape from them."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from data_pipeline.errors import UserError

Weights = dict[str, Tensor]

# Tables are padded to a multiple of one of these.
_TABLE_MULTIPLES = (8, 16, 32, 64, 128, 256, 512, 1024)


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
    """Of a matrix."""
    if name not in weights:
        raise UserError(f"the tensor {name} is missing")
    if weights[name].ndim != 2 or not weights[name].numel():
        raise UserError(f"the tensor {name} is not a matrix; a ZeRO-3 run must gather its weights")
    return weights[name].shape


def count_blocks(weights: Weights) -> int:
    return len({name.split(".")[1] for name in weights if name.startswith("blocks.")})


def without_padding(weights: Weights, tokens: int) -> Weights:
    """The tables' first rows, if the others only round their number up. No token has those."""
    rows = len(weights["embedding.weight"])
    extra = rows - tokens
    is_rounded = any(
        rows % multiple == 0 and 0 < extra <= multiple for multiple in _TABLE_MULTIPLES
    )
    if not is_rounded or extra > max(128, tokens // 32):
        return weights
    tables = ("embedding.weight", "output.weight", "output.bias")
    return weights | {name: weights[name][:tokens] for name in tables if name in weights}
