"""Rotary positions: channel k of a head turns together with channel k + head_width / 2."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """The cosine and the sine [L, 1, head_width / 2] of each position's angles."""

    cos: Tensor
    sin: Tensor


def frequencies(count: int, like: Tensor) -> Tensor:
    return 10000.0 ** (-torch.arange(count, device=like.device, dtype=like.dtype) / count)


def rotation(h: Tensor, head_width: int, start: int) -> Rotation:
    """For the positions of h [B, L, d], which are numbered from `start`."""
    positions = torch.arange(start, start + h.shape[1], device=h.device, dtype=h.dtype)
    phases = positions[:, None, None] * frequencies(head_width // 2, h)
    return Rotation(cos=phases.cos(), sin=phases.sin())


def turned(x: Tensor, rotary: Rotation) -> Tensor:
    """Queries or keys [B, L, H, D], each turned by its position's angles."""
    cos, sin = rotary
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)
