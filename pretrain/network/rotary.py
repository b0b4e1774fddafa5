"""Rotary positions: channel k of a head turns together with channel k + head_width / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .block_shape import BlockShape


class Rotation(NamedTuple):
    """The cosine and the sine [B or 1, L, 1, head_width / 2] of each position's angles."""

    cos: Tensor
    sin: Tensor


def frequencies(count: int, like: Tensor, base: float = 10000.0) -> Tensor:
    return base ** (-torch.arange(count, device=like.device, dtype=like.dtype) / count)


def rotary_rates(shape: BlockShape, like: Tensor) -> Tensor:
    """The angle by which each pair of channels turns from one position to the next.

    Llama 3's scaling slows down the pairs that made few turns in the original length.
    """
    rates = frequencies(shape.head_width // 2, like, base=shape.rope_base)
    if shape.rope_scaling is None:
        return rates
    factor, few_turns, many_turns, original_length = shape.rope_scaling
    turns = rates * original_length / math.tau
    kept = ((turns - few_turns) / (many_turns - few_turns)).clamp(0, 1)
    return torch.lerp(rates / factor, rates, kept)


def rotation(positions: Tensor, shape: BlockShape, like: Tensor) -> Rotation:
    """For positions [B or 1, L]."""
    phases = positions.to(like.dtype)[..., None, None] * rotary_rates(shape, like)
    return Rotation(cos=phases.cos(), sin=phases.sin())


def turned(x: Tensor, rotary: Rotation) -> Tensor:
    """Queries or keys [B, L, H, D], each turned by its position's angles."""
    cos, sin = rotary
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
